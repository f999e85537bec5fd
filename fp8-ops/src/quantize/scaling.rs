//! Where the multipliers of a quantization come from.

use fp8_core::plumbing::{ensure, sys};
use fp8_core::{DType, Format, Result, ScaledTensorRef, TensorRef};

use super::checks::check_one_per_block;

/// The floor under amax, which keeps the multiplier of a block of zeros finite.
const SMALLEST_AMAX: f32 = 1e-12;
const LARGEST_MARGIN: u32 = 64;
const F32_EXPONENT_MASK: u32 = 0x7F80_0000;

/// How a block's amax becomes its multiplier. By default that is `largest / max(amax, 1e-12)`.
///
/// The options apply in this order: `max_amax`, `margin`, `max_multiplier`, `power_of_two`. An amax
/// that is NaN or infinite gives NaN whatever they are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct ScaleRule {
    max_amax: Option<f32>,
    margin: u32,
    max_multiplier: Option<f32>,
    power_of_two: bool,
}

impl ScaleRule {
    /// The default rule.
    pub fn new() -> Self {
        Self::default()
    }

    /// Caps amax, so that outliers saturate and leave the rest of their block its precision.
    pub fn max_amax(self, cap: f32) -> Self {
        Self {
            max_amax: Some(cap),
            ..self
        }
    }

    /// Divides the multiplier by 2 to this power, at most 64, as headroom for values that grow.
    pub fn margin(self, margin: u32) -> Self {
        Self { margin, ..self }
    }

    /// Caps the multiplier. 65504 reproduces the recipes that hold it in f16.
    pub fn max_multiplier(self, cap: f32) -> Self {
        Self {
            max_multiplier: Some(cap),
            ..self
        }
    }

    /// Rounds the multiplier down to a power of two, so that scaling by it is exact.
    pub fn power_of_two(self, power_of_two: bool) -> Self {
        Self {
            power_of_two,
            ..self
        }
    }

    pub(crate) fn check(&self, op: &str) -> Result<()> {
        for (name, cap) in [
            ("max_amax", self.max_amax),
            ("max_multiplier", self.max_multiplier),
        ] {
            let Some(cap) = cap else { continue };
            ensure!(
                cap.is_normal() && cap > 0.0,
                op, name => "must be finite and at least {:e}, but it is {cap:?}",
                f32::MIN_POSITIVE
            );
        }
        let margin = self.margin;
        ensure!(
            margin <= LARGEST_MARGIN,
            op, "margin" => "must be at most {LARGEST_MARGIN}, but it is {margin}"
        );
        Ok(())
    }

    /// The GPU takes the same f32 steps, so the two agree to the bit.
    pub(super) fn multiplier(&self, amax: f32, format: Format) -> f32 {
        if !amax.is_finite() {
            return f32::NAN;
        }
        let amax = amax
            .min(self.max_amax.unwrap_or(f32::MAX))
            .max(SMALLEST_AMAX);
        let with_margin = format.largest() / amax / (1u128 << self.margin) as f32;
        let capped = with_margin
            .min(self.max_multiplier.unwrap_or(f32::MAX))
            .max(f32::MIN_POSITIVE);
        if self.power_of_two {
            f32::from_bits(capped.to_bits() & F32_EXPONENT_MASK)
        } else {
            capped
        }
    }

    pub(crate) fn to_raw(self) -> sys::fp8_scale_rule {
        sys::fp8_scale_rule {
            max_amax: self.max_amax.unwrap_or(0.0),
            max_multiplier: self.max_multiplier.unwrap_or(0.0),
            margin: self.margin as i32,
            power_of_two: self.power_of_two.into(),
        }
    }
}

/// Where each block's multiplier comes from.
///
/// A given tensor is read on the device. It is packed f32 with one value for each block, shaped
/// like the scales or like them flattened to a matrix or a vector.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scaling<'a> {
    /// From the block's own amax. A NaN or an infinity makes its block NaN, and touches no other.
    Dynamic(ScaleRule),
    /// From a given amax, such as the maximum of [`amax`](crate::amax) over several ranks.
    FromAmax(TensorRef<'a>, ScaleRule),
    /// `code = saturate(value × multiplier)`, and the scale is `1 / multiplier`.
    Multiplier(TensorRef<'a>),
    /// `code = saturate(value / scale)`.
    Scale(TensorRef<'a>),
}

impl Default for Scaling<'_> {
    fn default() -> Self {
        Self::Dynamic(ScaleRule::new())
    }
}

impl<'a> Scaling<'a> {
    /// The given tensor, if there is one, and what errors call it.
    pub(super) fn given(&self) -> (&'static str, Option<&TensorRef<'a>>) {
        match self {
            Self::Dynamic(_) => ("", None),
            Self::FromAmax(amax, _) => ("amax", Some(amax)),
            Self::Multiplier(multiplier) => ("multiplier", Some(multiplier)),
            Self::Scale(scale) => ("scale", Some(scale)),
        }
    }

    pub(super) fn rule(&self) -> Option<ScaleRule> {
        match *self {
            Self::Dynamic(rule) | Self::FromAmax(_, rule) => Some(rule),
            Self::Multiplier(_) | Self::Scale(_) => None,
        }
    }

    pub(super) fn map_given(
        mut self,
        map: impl FnOnce(TensorRef<'a>) -> Result<TensorRef<'a>>,
    ) -> Result<Self> {
        if let Self::FromAmax(given, _) | Self::Multiplier(given) | Self::Scale(given) = &mut self {
            *given = map(*given)?;
        }
        Ok(self)
    }

    pub(super) fn check(&self, op: &str, out: &ScaledTensorRef) -> Result<()> {
        if let (name, Some(given)) = self.given() {
            let dtype = given.dtype();
            ensure!(dtype == DType::F32, op, name => "must be f32, but it is {dtype}");
            check_one_per_block(op, name, given, out.shape(), out.granularity())?;
        }
        self.rule().map_or(Ok(()), |rule| rule.check(op))
    }

    pub(super) fn to_raw(self) -> sys::fp8_scaling {
        match self {
            Self::Dynamic(_) => sys::FP8_SCALING_DYNAMIC,
            Self::FromAmax(..) => sys::FP8_SCALING_GIVEN_AMAX,
            Self::Multiplier(_) => sys::FP8_SCALING_GIVEN_MULTIPLIER,
            Self::Scale(_) => sys::FP8_SCALING_GIVEN_SCALE,
        }
    }
}
