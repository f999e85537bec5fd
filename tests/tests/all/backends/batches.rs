//! The batched GEMM on every back end.

use fp8_ops::{
    Autotuner, Backend, DType, Device, ErrorKind, Format, Granularity, MatmulOptions, Result,
    ScaledTensor, batched_mm,
};
use fp8_tests::matmul::{Data, FORMAT_PAIRS, Spec, assert_same, with_scales};
use fp8_tests::{assert_error, download, on_each_device, oracle, upload};

use super::stack::{Scales, Stack};
use super::{VENDORS, assert_ran_on, check_each, plain};

on_each_device!(
    large_grid_on_every_back_end_tuned_or_not,
    large_mix_of_scales_on_the_vendors,
    no_batches,
    large_count_of_batches,
);

fn large_grid_on_every_back_end_tuned_or_not(device: &Device) {
    let pick = |index: usize, bit: usize, sizes: [usize; 2]| sizes[index >> bit & 1];
    let grid = (0..16).flat_map(|i| {
        let sizes = [
            pick(i, 0, [48, 128]),
            pick(i, 1, [64, 80]),
            pick(i, 2, [64, 256]),
        ];
        let spec = plain(sizes, Data::Normal);
        FORMAT_PAIRS.map(|formats| (pick(i, 3, [1, 16]), Spec { formats, ..spec }))
    });
    check_each(device, grid.collect(), |device, (count, spec)| {
        let stack = Stack::new(device, count, spec, [Scales::Tensor; 2]);
        let unquantized = stack.unquantized();
        let tuner = Autotuner::new().racing_vendors();
        for backend in [
            Backend::CublasLt,
            Backend::Cudnn,
            Backend::Cutlass,
            Backend::Auto,
        ] {
            for (dtype, tuned) in [DType::F16, DType::BF16]
                .into_iter()
                .flat_map(|d| [(d, false), (d, true)])
            {
                let options = MatmulOptions::new(dtype).backend(backend);
                let options = if tuned {
                    options.autotuner(&tuner)
                } else {
                    options
                };
                let is_cublaslt = backend == Backend::CublasLt && !device.is_cpu();
                if is_cublaslt && spec.formats == [Format::E5M2; 2] {
                    assert_error(
                        stack.run(&options),
                        ErrorKind::Unsupported,
                        &["E5M2", "`cutlass`"],
                    );
                    continue;
                }
                let similarity = oracle::cosine(&unquantized, &stack.check(&options));
                assert!(similarity > 0.99, "{similarity} on {backend}: {spec:?}");
                if !(tuned && backend == Backend::Auto) {
                    assert_ran_on(device, backend);
                }
            }
        }
    });
}

fn large_mix_of_scales_on_the_vendors(device: &Device) {
    use Scales::{Batch, Broadcast, Row, Tensor};
    let mixes = [
        [Batch, Batch],
        [Row, Row],
        [Row, Tensor],
        [Batch, Row],
        [Broadcast, Tensor],
        [Tensor, Broadcast],
        [Row, Broadcast],
    ];
    // An odd M leaves the scales of most GEMMs unaligned.
    let cases = mixes.into_iter().flat_map(|mix| [(mix, 48), (mix, 3)]);
    let cases = cases.flat_map(|case| VENDORS.map(|backend| (backend, case)));
    check_each(device, cases.collect(), |device, (backend, (scales, m))| {
        let stack = Stack::new(device, 5, plain([m, 80, 64], Data::Normal), scales);
        stack.check(&MatmulOptions::new(DType::BF16).backend(backend));
        assert_ran_on(device, backend);
    });
}

fn no_batches(device: &Device) -> Result<()> {
    let per_tensor = Granularity::PerTensor;
    let none = ScaledTensor::zeros(device, Format::E4M3, [0, 16, 16], per_tensor, DType::F32)?;
    for backend in VENDORS {
        let options = MatmulOptions::new(DType::BF16).backend(backend);
        assert_eq!(batched_mm(&none, &none, &options)?.shape(), [0, 16, 16]);
    }
    Ok(())
}

/// More GEMMs than a grid has blocks along its second or third axis.
fn large_count_of_batches(device: &Device) {
    const COUNT: usize = 70_001;
    let (n, k) = (8, 16);
    let value = |gemm: usize, side: usize| [gemm % 7, gemm % 5][side] as f32;
    let [a, b] = [(0, 1), (1, n)].map(|(side, rows)| {
        let codes = Vec::from_iter((0..COUNT * rows * k).map(|i| value(i / (rows * k), side)));
        let codes = upload(device, &codes, DType::E4M3, [COUNT, rows, k]);
        with_scales(codes, &[0.25], Granularity::PerTensor)
    });
    let expected = Vec::from_iter((0..COUNT * n).map(|i| value(i / n, 0) * value(i / n, 1)));
    check_each(device, VENDORS.into(), |_, backend| {
        let options = MatmulOptions::new(DType::F32).backend(backend);
        let out = batched_mm(&a, &b, &options).unwrap();
        assert_same(&download(&out), &expected, n, backend);
    });
}
