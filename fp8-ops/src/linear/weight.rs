//! What a layer needs of an FP8 weight, however its codes are stored.

use fp8_core::{ScaledTensor, ScaledTensorRef};

use crate::matmul::{PackedWeight, WeightParts};

/// The weight of a [`FrozenLinear`](super::FrozenLinear): a [`ScaledTensor`], a sparse weight of
/// `fp8-sparse`, or a view of either. Only this library's types implement it.
pub trait FrozenWeight: AsWeight {}

impl<W: AsWeight> FrozenWeight for W {}

/// No other crate can name it, which seals [`FrozenWeight`].
pub trait AsWeight {
    fn as_weight(&self) -> Weight<'_>;
}

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "it is a short-lived view")]
pub enum Weight<'a> {
    Dense(ScaledTensorRef<'a>),
    Packed(&'a dyn PackedWeight),
}

impl<'a> Weight<'a> {
    #[inline]
    pub(super) fn parts(self) -> WeightParts<'a> {
        match self {
            Self::Packed(weight) => weight.parts(),
            Self::Dense(weight) => WeightParts {
                storage: weight.codes(),
                scales: weight.scales(),
                shape: weight.shape(),
                format: weight.format(),
                granularity: weight.granularity(),
            },
        }
    }
}

impl AsWeight for ScaledTensor {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Dense(self.view())
    }
}

impl AsWeight for ScaledTensorRef<'_> {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Dense(*self)
    }
}

impl<W: PackedWeight> AsWeight for W {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Packed(self)
    }
}
