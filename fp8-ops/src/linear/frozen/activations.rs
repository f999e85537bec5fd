//! How a frozen layer takes its input.

use fp8_core::plumbing::ensure;
use fp8_core::{Format, Granularity, Result};

use crate::ScaleRule;
use crate::linear::Cast;
use crate::linear::cast::check_pair;
use crate::linear::weight::Weight;
use crate::matmul::check_weight_only_granularity;

/// How a frozen layer quantizes its input, always to E4M3.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activations {
    /// It does not. For an FP8 weight, which makes the layer weight-only, an input of f32 is rounded
    /// to bf16. For a weight that is not quantized either, the input is rounded to its dtype.
    Unquantized,
    /// With this calibrated scale for the whole tensor: `real = code × scale`.
    Static(f32),
    /// With scales from its own amax. `PerRow` is a scale for each token.
    Dynamic(Granularity),
    /// With a scale for each token, from the lesser of its amax and this cap.
    Capped(f32),
}

impl Activations {
    pub(crate) fn cast(self) -> Option<Cast> {
        let cast = |granularity| Cast::dynamic(Format::E4M3, granularity);
        match self {
            Self::Unquantized => None,
            Self::Static(_) => Some(cast(Granularity::PerTensor)),
            Self::Dynamic(granularity) => Some(cast(granularity)),
            Self::Capped(cap) => {
                Some(cast(Granularity::PerRow).rule(ScaleRule::new().max_amax(cap)))
            }
        }
    }

    pub(super) fn check(self, op: &str, weight: Weight) -> Result<()> {
        let Some((_, granularity)) = weight.scheme() else {
            ensure!(
                self == Self::Unquantized,
                op, "activations" => "must be Unquantized, as `weight` is {} with no scales, but they are {self:?}",
                weight.storage().dtype()
            );
            return Ok(());
        };
        if let Self::Static(value) | Self::Capped(value) = self {
            ensure!(
                value.is_normal() && value > 0.0,
                op, "activations" => "must hold a finite and positive value, but it is {self:?}"
            );
        }
        let Some(cast) = self.cast() else {
            ensure!(
                matches!(weight, Weight::Dense(_)),
                op => "a sparse weight needs quantized `activations`, but they are {self:?}"
            );
            return check_weight_only_granularity(op, "weight", granularity);
        };
        let activations = ("activations", cast.granularity);
        check_pair(op, activations, ("weight", granularity))
    }
}
