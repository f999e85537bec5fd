//! Sparse ops in chains of programmatic dependent launches, and in graphs.

use fp8_ops::{DType, Device, ErrorKind, Format, Granularity, Result, Stream, Tensor, Workspace};
use fp8_sparse::{
    SparseWeightRef, compress, compress_into, find_violation, prune_and_compress_into, prune_into,
    sparse_mm_into,
};
use fp8_tests::matmul::{Case, Data, Spec, assert_same};
use fp8_tests::{assert_error, download, on_each_device, on_gpu, upload};

use super::{blank_packed, spec};

on_each_device!(a_large_chain_reads_fresh_weights);
on_gpu!(
    a_large_captured_chain_reads_fresh_weights,
    a_graph_keeps_its_weight_and_refuses_to_check
);

const N: usize = 1024;
const K: usize = 2048;

/// Rounds that each prune one of two weights, pack it over the last one, and multiply by it.
struct Chain {
    case: Case,
    /// The case's codes, and their negation.
    sources: [Tensor; 2],
    pruned: Tensor,
    packed: Tensor,
    outputs: Vec<Tensor>,
}

impl Chain {
    fn new(device: &Device) -> Result<Self> {
        let case = Spec {
            bias: None,
            ..spec([8, N, K], Data::Integers)
        }
        .on(device);
        let codes = download(case.b.codes());
        let signed = |sign: f32| Vec::from_iter(codes.iter().map(|code| code * sign));
        Ok(Self {
            sources: [1.0, -1.0].map(|sign| upload(device, &signed(sign), DType::E4M3, [N, K])),
            pruned: Tensor::zeros(device, DType::E4M3, [N, K])?,
            packed: blank_packed(device, [N, K])?,
            outputs: (0..12)
                .map(|_| Tensor::zeros(device, DType::F32, [8, N]))
                .collect::<Result<_>>()?,
            case,
        })
    }

    fn queue(&mut self, stream: &Stream) -> Result<()> {
        let (a, scales) = (&self.case.a, self.case.b.scales());
        let options = self.case.options(DType::F32);
        for (source, out) in self.sources.iter().cycle().zip(&mut self.outputs) {
            prune_into(stream, source, None, &mut self.pruned)?;
            prune_and_compress_into(stream, &self.pruned, &mut self.packed)?;
            // SAFETY: the library writes these bytes first, on the same stream.
            let b = unsafe {
                SparseWeightRef::from_parts(
                    &self.packed,
                    [N, K],
                    Format::E4M3,
                    scales,
                    Granularity::PerRow,
                )
            }?;
            sparse_mm_into(stream, a, b, &options, out, &mut Workspace::default())?;
        }
        Ok(())
    }

    fn assert_right(&self) {
        let product = self.case.rounded(DType::F32);
        for (round, out) in self.outputs.iter().enumerate() {
            let expected =
                Vec::from_iter(product.iter().map(|value| value * [1.0, -1.0][round % 2]));
            assert_same(&download(out), &expected, N, format_args!("round {round}"));
        }
    }
}

fn a_large_chain_reads_fresh_weights(device: &Device) -> Result<()> {
    let mut chain = Chain::new(device)?;
    chain.queue(&Stream::new(device)?)?;
    chain.assert_right();
    Ok(())
}

fn a_large_captured_chain_reads_fresh_weights(device: &Device) -> Result<()> {
    let mut chain = Chain::new(device)?;
    let graph = device.capture(|stream| chain.queue(stream))?;
    for _ in 0..10 {
        graph.launch(&device.default_stream())?;
        chain.assert_right();
    }
    Ok(())
}

fn a_graph_keeps_its_weight_and_refuses_to_check(device: &Device) -> Result<()> {
    let case = spec([5, 70, 96], Data::Integers).on(device);
    let (weight, options) = (compress(&case.b)?, case.options(DType::F32));
    let mut packed = blank_packed(device, [70, 96])?;
    let mut out = Tensor::zeros(device, DType::F32, [5, 70])?;
    let graph = device.capture(|stream| {
        let (codes, kind) = (case.b.codes(), ErrorKind::Unsupported);
        assert_error(
            find_violation(stream, codes),
            kind,
            &["find_violation", "capture"],
        );
        assert_error(
            compress_into(stream, codes, &mut packed),
            kind,
            &["compress", "capture"],
        );
        sparse_mm_into(
            stream,
            &case.a,
            &weight,
            &options,
            &mut out,
            &mut Workspace::default(),
        )
    })?;
    drop(weight);
    // This would take the weight's memory, had it been freed.
    let _other = blank_packed(device, [70, 96])?;
    graph.launch(&device.default_stream())?;
    case.assert_right(&download(&out), &options);
    Ok(())
}
