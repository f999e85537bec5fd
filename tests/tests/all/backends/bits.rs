//! Fast accumulation gives cuBLASLt's bits, where neither side splits K.

use fp8_ops::{
    Accumulation, Backend, DType, Device, Format, Granularity, MatmulOptions, MatmulProblem,
    Result, ScaledTensor, Tensor, Workspace, scaled_mm_into,
};
use fp8_tests::matmul::{Mismatch, with_scales};
use fp8_tests::{HIGH_PRECISION, Random, download, on_gpu};

use super::check_each;

on_gpu!(large_layers_of_llama_70b);

const LAYERS: [[usize; 2]; 4] = [[10240, 8192], [8192, 8192], [57344, 8192], [8192, 28672]];

/// Codes that are uniform in [0, 1). They repeat at a prime period, so no two rows are the same.
fn uniform(device: &Device, [rows, k]: [usize; 2], scale: f32) -> Result<ScaledTensor> {
    const PERIOD: usize = 1_000_003;
    let values = Random::new(rows as u64).uniform(PERIOD, 0.0, 1.0);
    let mut period = vec![0; PERIOD];
    Format::E4M3.encode_slice(&values, Default::default(), &mut period);
    let codes = period.repeat((rows * k).div_ceil(PERIOD));
    let codes = Tensor::from_codes(device, &codes[..rows * k], Format::E4M3, [rows, k])?;
    Ok(with_scales(codes, &[scale], Granularity::PerTensor))
}

/// cuBLASLt can split K only through a workspace, so it gets none.
fn product(a: &ScaledTensor, b: &ScaledTensor, options: &MatmulOptions) -> Result<Vec<f32>> {
    let device = a.device();
    let mut out = Tensor::zeros(device, options.out_dtype(), [a.shape()[0], b.shape()[0]])?;
    let (stream, workspace) = (device.default_stream(), &mut Workspace::default());
    scaled_mm_into(&stream, a, b, options, &mut out, workspace)?;
    Ok(download(&out))
}

fn compare(a: &ScaledTensor, b: &ScaledTensor, out: DType) -> Result<()> {
    let (device, n) = (a.device(), b.shape()[0]);
    let fast = MatmulOptions::new(out).accumulation(Accumulation::Fast);
    let plans = MatmulProblem::of(a, b, &fast)?.plans(device)?;
    let unsplit = plans
        .into_iter()
        .find(|plan| !plan.name().contains("split"));
    let ours = product(a, b, &fast.plan(unsplit.expect("some plan keeps K whole")))?;
    let theirs = product(a, b, &fast.backend(Backend::CublasLt))?;
    assert!(ours.iter().step_by(1009).all(|&value| value > 0.0));
    if ours != theirs {
        let mismatch = Mismatch::exact(&ours, &theirs, n).expect("they differ");
        panic!("{} by {} in {out}: {mismatch}", a.shape(), b.shape());
    }
    Ok(())
}

fn large_layers_of_llama_70b(device: &Device) {
    // The scales are not powers of two, so that the order in which they apply shows in the bits.
    let weights = LAYERS.map(|layer| uniform(device, layer, 1.3).unwrap());
    let shapes = [2048, 228, 12]
        .into_iter()
        .flat_map(|m| weights.iter().map(move |b| (m, b)));
    let cases = shapes.flat_map(|shape| HIGH_PRECISION.map(|out| (shape, out)));
    check_each(device, cases.collect(), |device, ((m, b), out)| {
        let a = uniform(device, [m, b.shape()[1]], 0.37).unwrap();
        compare(&a, b, out).unwrap();
    });
}
