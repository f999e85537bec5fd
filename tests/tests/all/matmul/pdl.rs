//! Programmatic dependent launch (PDL): a GEMM that starts before the previous kernel ends must
//! still see all that kernel's writes.

use fp8_ops::{
    DType, Device, Granularity, MatmulOptions, Result, ScaledTensor, ScaledTensorRef, Stream,
    Tensor, Workspace, scaled_mm_into,
};
use fp8_tests::matmul::{Case, Data, Spec, assert_same, constant, with_scales};
use fp8_tests::{download, on_each_device, on_gpu, upload};

on_each_device!(a_large_chain_reads_fresh_weights_and_scales);
on_gpu!(a_large_captured_chain_reads_fresh_weights_and_scales);

const ROUNDS: usize = 48;
const N: usize = 256;
const K: usize = 256;
/// K of the GEMMs that write the weights and the scales. It is long, to make them slow.
const DEPTH: usize = 4096;

/// Rounds of three GEMMs. Two overwrite the weights and the scales that the third reads. They are
/// GEMMs because no other kernel lets its successor start as early.
struct Chain {
    /// Its `a` is the input, and its `b` has the weights' codes, apart from their sign.
    case: Case,
    /// The weights' codes, padded to `DEPTH`.
    source: ScaledTensor,
    /// The identity and its negation, padded to `DEPTH`.
    signs: [ScaledTensor; 2],
    ones: ScaledTensor,
    /// Rows whose product with `ones` is 1, 2 and 4.
    factors: [ScaledTensor; 3],
    weights: Tensor,
    scales: Tensor,
    outputs: Vec<Tensor>,
}

impl Chain {
    fn new(device: &Device, m: usize) -> Result<Self> {
        let granularities = [Granularity::PerRow, Granularity::PerTensor];
        let case = Spec {
            bias: None,
            granularities,
            ..Spec::new([m, N, K], Data::Integers)
        }
        .on(device);
        let padded = |rows: usize, value: &dyn Fn(usize, usize) -> f32| {
            let mut codes = vec![0.0; rows * DEPTH];
            (0..rows * K).for_each(|index| {
                codes[index / K * DEPTH + index % K] = value(index / K, index % K)
            });
            with_scales(
                upload(device, &codes, DType::E4M3, [rows, DEPTH]),
                &[1.0],
                Granularity::PerTensor,
            )
        };
        let (codes, scale) = (download(case.b.codes()), download(case.b.scales())[0]);
        Ok(Self {
            source: padded(N, &|row, col| codes[row * K + col]),
            signs: [1.0, -1.0]
                .map(|sign| padded(K, &|row, col| if row == col { sign } else { 0.0 })),
            ones: constant(device, 1.0, scale / DEPTH as f32, [N, DEPTH]),
            factors: [1.0, 2.0, 4.0].map(|factor| constant(device, 1.0, factor, [1, DEPTH])),
            weights: Tensor::zeros(device, DType::E4M3, [N, K])?,
            scales: Tensor::zeros(device, DType::F32, [N, 1])?,
            outputs: (0..ROUNDS)
                .map(|_| Tensor::zeros(device, DType::BF16, [m, N]))
                .collect::<Result<_>>()?,
            case,
        })
    }

    fn queue(&mut self, stream: &Stream) -> Result<()> {
        let multiply = |a: ScaledTensorRef, b: ScaledTensorRef, out: &mut Tensor| {
            scaled_mm_into(
                stream,
                a,
                b,
                &MatmulOptions::new(out.dtype()),
                out,
                &mut Workspace::default(),
            )
        };
        for (round, out) in self.outputs.iter_mut().enumerate() {
            let mut writes = [
                (&self.source, &self.signs[round % 2], &mut self.weights),
                (&self.ones, &self.factors[round % 3], &mut self.scales),
            ];
            // The two writers take turns at being the kernel just before the reader.
            writes.rotate_left(round / 6 % 2);
            for (a, b, written) in writes {
                multiply(a.view(), b.view(), written)?;
            }
            let b = ScaledTensorRef::from_parts(
                &self.weights,
                &self.scales,
                Granularity::PerRow,
                DType::F32,
            )?;
            multiply(self.case.a.view(), b, out)?;
        }
        Ok(())
    }

    fn assert_right(&self) {
        let base = self.case.rounded(DType::BF16);
        for (round, out) in self.outputs.iter().enumerate() {
            let factor = [1.0, -1.0][round % 2] * [1.0, 2.0, 4.0][round % 3];
            let expected: Vec<f32> = base.iter().map(|value| value * factor).collect();
            assert_same(
                &download(out),
                &expected,
                N,
                format_args!("round {round} of {:?}", self.case.spec),
            );
        }
    }
}

fn a_large_chain_reads_fresh_weights_and_scales(device: &Device) -> Result<()> {
    for m in [8, 300] {
        let mut chain = Chain::new(device, m)?;
        chain.queue(&Stream::new(device)?)?;
        chain.assert_right();
    }
    Ok(())
}

fn a_large_captured_chain_reads_fresh_weights_and_scales(device: &Device) -> Result<()> {
    for m in [8, 300] {
        let mut chain = Chain::new(device, m)?;
        let graph = device.capture(|stream| chain.queue(stream))?;
        for _ in 0..10 {
            graph.launch(&device.default_stream())?;
            chain.assert_right();
        }
    }
    Ok(())
}
