//! The `_into` ops in a CUDA graph, where an allocation or a synchronization would be an error.

use fp8_ops::DType::{BF16, F32, U64};
use fp8_ops::Format::{E4M3, E5M2};
use fp8_ops::Granularity::{FirstAxis, PerRow, PerTensor};
use fp8_ops::{
    Device, Overflow, QuantizeOptions, Result, ScaledTensor, Scaling, Stream, Tensor, Workspace,
    amax_into, bf16, cast_into, count_codes_into, dequantize_into, quantize_into,
};
use fp8_tests::{Random, download, on_gpu};

use super::assert_same;

const SHAPE: [usize; 2] = [1040, 1368];

on_gpu!(a_chain_of_ops_replays_on_new_data);

/// Ops that each read what the one before wrote, and share one workspace that is never cleared.
struct Chain {
    x: Tensor,
    straight: ScaledTensor,
    transposed: ScaledTensor,
    requantized: ScaledTensor,
    values: Tensor,
    amax: Tensor,
    codes: Tensor,
    counts: Tensor,
    workspace: Workspace,
}

impl Chain {
    fn new(device: &Device) -> Result<Self> {
        let [rows, cols] = SHAPE;
        Ok(Self {
            x: Tensor::zeros(device, BF16, SHAPE)?,
            straight: ScaledTensor::zeros(device, E4M3, SHAPE, PerTensor, BF16)?,
            transposed: ScaledTensor::zeros(device, E4M3, [cols, rows], PerRow, BF16)?,
            requantized: ScaledTensor::zeros(device, E5M2, SHAPE, PerTensor, BF16)?,
            values: Tensor::zeros(device, F32, SHAPE)?,
            amax: Tensor::zeros(device, F32, [cols])?,
            codes: Tensor::zeros(device, E4M3.into(), SHAPE)?,
            counts: Tensor::zeros(device, U64, [2])?,
            workspace: Workspace::new(device, 1 << 20)?,
        })
    }

    fn run(&mut self, stream: &Stream) -> Result<()> {
        let workspace = &mut self.workspace;
        let both = QuantizeOptions::new().transposed_out(&mut self.transposed, Scaling::default());
        quantize_into(stream, &self.x, both, &mut self.straight, workspace)?;
        quantize_into(
            stream,
            &self.straight,
            QuantizeOptions::new(),
            &mut self.requantized,
            workspace,
        )?;
        dequantize_into(stream, &self.requantized, &mut self.values)?;
        amax_into(stream, &self.values, FirstAxis, &mut self.amax, workspace)?;
        cast_into(stream, &self.values, Overflow::Saturate, &mut self.codes)?;
        count_codes_into(stream, &self.codes, &mut self.counts)
    }

    fn results(&self) -> [Vec<f32>; 4] {
        [
            self.transposed.codes(),
            self.transposed.scales(),
            self.amax.view(),
            self.codes.view(),
        ]
        .map(download)
    }
}

fn a_chain_of_ops_replays_on_new_data(gpu: &Device) -> Result<()> {
    let cpu = Device::cpu();
    let (mut chain, mut expected) = (Chain::new(gpu)?, Chain::new(&cpu)?);
    let graph = gpu.capture(|stream| chain.run(stream))?;
    let (stream, random) = (Stream::new(gpu)?, &mut Random::new(23));
    // The data shrinks, so an amax left over from one replay would be too large in the next.
    for size in [300.0, 1.0, 0.001] {
        let values = Vec::from_iter(
            random
                .normal(chain.x.len())
                .iter()
                .map(|value| bf16::from_f32(value * size)),
        );
        chain.x.copy_from_slice(&values)?;
        graph.launch(&stream)?;
        expected.x.copy_from_slice(&values)?;
        expected.run(&cpu.default_stream())?;

        for (index, (got, expected)) in chain.results().iter().zip(expected.results()).enumerate() {
            assert_same(&format!("result {index} at size {size}"), got, &expected);
        }
        assert_eq!(
            chain.counts.to_vec::<u64>()?,
            expected.counts.to_vec::<u64>()?,
            "counts at size {size}"
        );
    }
    Ok(())
}
