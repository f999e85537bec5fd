//! The layer: five ops that allocate nothing, and read the routing on the device.

use fp8_ops::Format::E4M3;
use fp8_ops::{
    DType, Device, Granularity, Groups, MatmulOptions, QuantizeOptions, Result, ScaledTensor,
    Source, Stream, Tensor, Workspace, WriteMode, combine_rows_into, grouped_mm_into, quantize,
    quantize_into,
};

use crate::routing::DeviceRouting;
use crate::{CHOICES, HIDDEN, INNER, TOKENS};

/// Each choice of an expert is one row of the GEMMs.
const ROWS: usize = TOKENS * CHOICES;

pub struct ExpertLayer {
    /// `[experts, 2 × INNER, HIDDEN]`: each expert's gate, then its up projection.
    gate_up_weights: ScaledTensor,
    /// `[experts, HIDDEN, INNER]`
    down_weights: ScaledTensor,
    gathered: ScaledTensor,
    gate_up: Tensor,
    activated: ScaledTensor,
    down: Tensor,
    /// With these scales, no op needs one.
    workspace: Workspace,
}

impl ExpertLayer {
    /// The granularities are those of the activations and of the weights.
    pub fn new(
        device: &Device,
        [gate_up, down]: [&Tensor; 2],
        [activations, weights]: [Granularity; 2],
    ) -> Result<Self> {
        let scaled =
            |cols| ScaledTensor::zeros(device, E4M3, [ROWS, cols], activations, DType::BF16);
        Ok(Self {
            gate_up_weights: quantize(gate_up, E4M3, weights)?,
            down_weights: quantize(down, E4M3, weights)?,
            gathered: scaled(HIDDEN)?,
            gate_up: Tensor::zeros(device, DType::BF16, [ROWS, 2 * INNER])?,
            activated: scaled(INNER)?,
            down: Tensor::zeros(device, DType::BF16, [ROWS, HIDDEN])?,
            workspace: Workspace::default(),
        })
    }

    pub fn forward(
        &mut self,
        stream: &Stream,
        x: &Tensor,
        routing: &DeviceRouting,
        out: &mut Tensor,
    ) -> Result<()> {
        let (groups, options) = (
            Groups::packed(&routing.offsets),
            MatmulOptions::new(DType::BF16),
        );
        let (dynamic, workspace) = (QuantizeOptions::new, &mut self.workspace);

        let tokens = Source::gather(x, &routing.token_of_row);
        quantize_into(stream, tokens, dynamic(), &mut self.gathered, workspace)?;
        let (a, b) = (&self.gathered, &self.gate_up_weights);
        grouped_mm_into(stream, a, b, groups, &options, &mut self.gate_up, workspace)?;

        let halves = self.gate_up.view();
        let activation = Source::silu_mul(halves.slice_cols(..INNER)?, halves.slice_cols(INNER..)?);
        quantize_into(
            stream,
            activation,
            dynamic(),
            &mut self.activated,
            workspace,
        )?;
        let (a, b) = (&self.activated, &self.down_weights);
        grouped_mm_into(stream, a, b, groups, &options, &mut self.down, workspace)?;

        let (rows, weights) = (&routing.row_of_choice, &routing.weights);
        combine_rows_into(stream, &self.down, rows, weights, WriteMode::Overwrite, out)
    }
}
