//! The activations of a gated MLP.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use fp8_core::plumbing::sys;

/// What a gated MLP applies to its gate projection, before it multiplies by the up projection.
///
/// A GPU uses fast approximations, which are good to about 1e-5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x / (1 + exp(−x))`
    #[default]
    Silu,
    /// `x × (1 + erf(x / √2)) / 2`
    Gelu,
    /// `x × (1 + tanh(√(2 / π) × (x + 0.044715 x³))) / 2`
    GeluTanh,
}

impl Activation {
    /// The GELUs are restated so that nothing cancels where `x` is negative.
    #[inline]
    pub(crate) fn apply(self, x: f32) -> f32 {
        let times_sigmoid = |of: f32| x / (1.0 + (-of).exp());
        match self {
            Self::Silu => times_sigmoid(x),
            Self::Gelu => 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2),
            Self::GeluTanh => {
                times_sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x))
            }
        }
    }

    pub(crate) fn to_raw(self) -> sys::fp8_activation {
        match self {
            Self::Silu => sys::FP8_ACTIVATION_SILU,
            Self::Gelu => sys::FP8_ACTIVATION_GELU,
            Self::GeluTanh => sys::FP8_ACTIVATION_GELU_TANH,
        }
    }
}
