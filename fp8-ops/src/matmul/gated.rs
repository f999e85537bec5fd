//! GEMMs whose epilogue multiplies an activated gate projection by an up projection.

use fp8_core::plumbing::{ensure, error};
use fp8_core::{
    DType, Granularity, Result, ScaledTensor, ScaledTensorMut, ScaledTensorRef, Stream, Tensor,
    TensorMut, Workspace,
};

use super::{Groups, Matmul, MatmulOptions, MatmulProblem, ScaledBatch};
use crate::{Activation, ScaleRule};

/// `activation(y[…, :H]) × y[…, H:]`, in a new tensor of f32, f16 or bf16, where `y` is what
/// [`scaled_mm`](super::scaled_mm) would give in f32. `y` never reaches memory.
///
/// So `b[2H, K]` and the bias hold the H rows of a gate projection, then those of an up projection.
/// Both operands are E4M3. If `b` has block scales, they are 128×128, and H is a multiple of 128.
///
/// Its tiles are large. With few rows and a narrow `b`, a plain GEMM followed by a quantization of
/// [`Source::gated`](crate::Source::gated) is faster.
///
/// ```
/// # use fp8_ops::*;
/// # let device = Device::cpu();
/// # let (e4m3, per_row) = (Format::E4M3, Granularity::PerRow);
/// let x = ScaledTensor::zeros(&device, e4m3, [10, 64], per_row, DType::BF16)?;
/// let gate_and_up = ScaledTensor::zeros(&device, e4m3, [2 * 32, 64], per_row, DType::BF16)?;
/// let y = gated_mm(&x, &gate_and_up, Activation::Silu, &MatmulOptions::new(DType::BF16))?;
/// assert_eq!(y.shape(), [10, 32]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
///
/// As for [`gated_mm_into`]. Also if the device is out of memory, or during a capture.
pub fn gated_mm<'a>(
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    activation: Activation,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::scaled(a.into(), b.into(), options).gated(activation);
    matmul.check()?.allocate_and_run()
}

/// [`gated_mm`] on `stream`, into a tensor or straight into FP8. It can be captured in a graph.
///
/// The dtype in `options` is that of `out`. [`MatmulProblem::gated`] sizes the workspace.
///
/// # Errors
///
/// As for [`scaled_mm_into`](super::scaled_mm_into), and if:
///
/// - an operand or `out` breaks a rule of [`gated_mm`] or of [`GatedOutput`];
/// - the options add to the output, have a result multiplier, or choose another back end than ours.
pub fn gated_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledTensorRef<'a>>,
    b: impl Into<ScaledTensorRef<'a>>,
    activation: Activation,
    options: &MatmulOptions,
    out: impl Into<GatedOutput<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::scaled(a.into(), b.into(), options).gated(activation);
    matmul.check()?.run_gated(stream, out.into(), workspace)
}

/// [`gated_mm`] of each group of rows with its expert in `b[E, 2H, K]`, as in
/// [`grouped_mm`](super::grouped_mm). Rows that belong to no group are zero.
///
/// # Errors
///
/// As for [`grouped_gated_mm_into`]. Also if the device is out of memory, or during a capture.
pub fn grouped_gated_mm<'a>(
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    activation: Activation,
    options: &MatmulOptions,
) -> Result<Tensor> {
    let matmul = Matmul::batched(a.into(), b.into(), Some(&groups), options).gated(activation);
    matmul.check()?.allocate_and_run()
}

/// [`grouped_gated_mm`] on `stream`, into a tensor or straight into FP8. It can be captured in a
/// graph. Rows of `out` that belong to no group are left as they were, and so are their scales.
///
/// # Errors
///
/// As for [`gated_mm_into`] and [`grouped_mm_into`](super::grouped_mm_into), and if the groups lie
/// along K.
#[expect(clippy::too_many_arguments)]
pub fn grouped_gated_mm_into<'a>(
    stream: &Stream,
    a: impl Into<ScaledBatch<'a>>,
    b: impl Into<ScaledBatch<'a>>,
    groups: Groups,
    activation: Activation,
    options: &MatmulOptions,
    out: impl Into<GatedOutput<'a>>,
    workspace: &mut Workspace,
) -> Result<()> {
    let matmul = Matmul::batched(a.into(), b.into(), Some(&groups), options).gated(activation);
    matmul.check()?.run_gated(stream, out.into(), workspace)
}

/// Where a gated GEMM writes.
///
/// A tensor of f32, f16 or bf16 converts into it. So does a scaled tensor with 1×128 blocks,
/// whose scales are found as [`quantize`](crate::quantize) finds them, or a pair of such a tensor
/// and a [`ScaleRule`].
#[derive(Debug)]
pub struct GatedOutput<'a> {
    pub(super) values: TensorMut<'a>,
    pub(super) scales: Option<(TensorMut<'a>, Granularity, ScaleRule)>,
}

impl GatedOutput<'_> {
    pub(super) fn check(&self, op: &str) -> Result<()> {
        let dtype = self.values.dtype();
        let Some((_, granularity, rule)) = &self.scales else {
            ensure!(
                dtype.is_high_precision(),
                op, "out" => "is {dtype}, so it needs scales; pass `{op}_into` a scaled tensor"
            );
            return Ok(());
        };
        ensure!(
            *granularity == Granularity::Group1x128,
            op, "out" => "must be scaled per 1×128 block, but it is scaled {granularity}"
        );
        rule.check(op)
    }
}

impl<'a> From<TensorMut<'a>> for GatedOutput<'a> {
    fn from(values: TensorMut<'a>) -> Self {
        Self {
            values,
            scales: None,
        }
    }
}

impl<'a> From<&'a mut Tensor> for GatedOutput<'a> {
    fn from(values: &'a mut Tensor) -> Self {
        values.view_mut().into()
    }
}

impl<'a> From<(ScaledTensorMut<'a>, ScaleRule)> for GatedOutput<'a> {
    fn from((out, rule): (ScaledTensorMut<'a>, ScaleRule)) -> Self {
        let granularity = out.granularity();
        let (values, scales) = out.into_parts();
        Self {
            values,
            scales: Some((scales, granularity, rule)),
        }
    }
}

impl<'a> From<ScaledTensorMut<'a>> for GatedOutput<'a> {
    fn from(out: ScaledTensorMut<'a>) -> Self {
        (out, ScaleRule::new()).into()
    }
}

impl<'a> From<&'a mut ScaledTensor> for GatedOutput<'a> {
    fn from(out: &'a mut ScaledTensor) -> Self {
        out.view_mut().into()
    }
}

impl MatmulProblem {
    /// The problem of [`gated_mm`], or if it is also [`grouped`](Self::grouped), of
    /// [`grouped_gated_mm`]. N is then H, the width of the output.
    #[must_use]
    pub fn gated(mut self) -> Self {
        self.gated = true;
        self
    }

    /// The further rules of a gated problem.
    pub(super) fn check_gate(&self) -> Result<()> {
        let (op, settings, [_, h, _]) = (self.op(), &self.settings, self.sizes);
        for (name, dtype) in ["a", "b"].into_iter().zip(self.dtypes) {
            if dtype != DType::E4M3 {
                return Err(error!(Unsupported, op, name => "must be E4M3, but it is {dtype}"));
            }
        }
        let refusal = if !settings.allows_our_kernels() {
            "only the `cutlass` back end has a gated GEMM"
        } else if self.batching.is_along_k() {
            "a gated GEMM takes no groups along K"
        } else if self.blocks == Some(Granularity::Group1x128) {
            "a gated GEMM takes no `b` that is scaled per 1×128 block"
        } else {
            ""
        };
        if !refusal.is_empty() {
            return Err(error!(
                Unsupported,
                op => "{refusal}; use a plain GEMM, and quantize `Source::gated` of its result"
            ));
        }
        ensure!(
            self.blocks.is_none() || h.is_multiple_of(128),
            op, "b" => "is scaled per 128×128 block, so H must be a multiple of 128, but it is {h}"
        );
        ensure!(!settings.add_to_output, op, "add_to_output" => "is not for a gated GEMM");
        Ok(())
    }
}
