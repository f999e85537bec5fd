//! The choices of a quantization, and its optional outputs.

use fp8_core::{ScaledTensorMut, TensorMut};

use super::{ScaleRule, Scaling};

/// How to scale and orient a quantized result, and what else to write in the same pass.
///
/// A [`ScaleRule`] or a [`Scaling`] converts into it.
#[derive(Debug, Default)]
#[must_use]
pub struct QuantizeOptions<'a> {
    pub(super) scaling: Scaling<'a>,
    pub(super) transpose: bool,
    pub(super) transposed_out: Option<(ScaledTensorMut<'a>, Scaling<'a>)>,
    pub(super) amax_out: Option<TensorMut<'a>>,
    pub(super) residual_out: Option<TensorMut<'a>>,
    /// Whether `residual_out` is also the residual to add.
    pub(super) residual_in_place: bool,
}

impl<'a> QuantizeOptions<'a> {
    /// Dynamic scaling under the default rule, with no other output.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the multipliers come from.
    pub fn scaling(self, scaling: Scaling<'a>) -> Self {
        Self { scaling, ..self }
    }

    /// Quantizes the transpose of the input, whose leading axes flatten into rows.
    ///
    /// The granularity describes the result: per row, it has a scale for each column of the input.
    pub fn transpose(self, transpose: bool) -> Self {
        Self { transpose, ..self }
    }

    /// Also quantizes the transpose of the input into `out`, under that tensor's own format and
    /// granularity. The backward pass of a linear layer needs both orientations.
    pub fn transposed_out(self, out: impl Into<ScaledTensorMut<'a>>, scaling: Scaling<'a>) -> Self {
        Self {
            transposed_out: Some((out.into(), scaling)),
            ..self
        }
    }

    /// Overwrites `out`, one f32, f16 or bf16 of any shape, with the amax of all the values. That
    /// is taken after a norm or an activation, and before any multiplier.
    pub fn amax_out(self, out: impl Into<TensorMut<'a>>) -> Self {
        Self {
            amax_out: Some(out.into()),
            ..self
        }
    }

    /// Writes the sum of `x` and [`Source::residual`](crate::Source::residual) to `out`.
    pub fn residual_out(self, out: impl Into<TensorMut<'a>>) -> Self {
        Self {
            residual_out: Some(out.into()),
            residual_in_place: false,
            ..self
        }
    }

    /// Takes the place of [`Source::residual`](crate::Source::residual), and overwrites `residual`
    /// with the sum.
    pub fn residual_in_place(self, residual: impl Into<TensorMut<'a>>) -> Self {
        Self {
            residual_in_place: true,
            ..self.residual_out(residual)
        }
    }
}

impl<'a> From<Scaling<'a>> for QuantizeOptions<'a> {
    fn from(scaling: Scaling<'a>) -> Self {
        Self::new().scaling(scaling)
    }
}

impl From<ScaleRule> for QuantizeOptions<'_> {
    fn from(rule: ScaleRule) -> Self {
        Scaling::Dynamic(rule).into()
    }
}
