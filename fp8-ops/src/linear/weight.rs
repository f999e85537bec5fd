//! What a layer needs of a weight, however it is stored.

use std::fmt::Debug;

use fp8_core::{Format, Granularity, ScaledTensor, ScaledTensorRef, Shape, Tensor, TensorRef};

use crate::matmul::PackedWeight;

/// The weight of a [`FrozenLinear`](super::FrozenLinear): a [`ScaledTensor`], a sparse weight of
/// `fp8-sparse`, a [`Tensor`] that is not quantized, or a view or a
/// [box](super::FrozenLinear::boxed) of any of those. Only this library's types implement it.
pub trait FrozenWeight: AsWeight {}

impl<W: AsWeight> FrozenWeight for W {}

/// No other crate can name it, which seals [`FrozenWeight`].
pub trait AsWeight: Debug + Send + Sync {
    fn as_weight(&self) -> Weight<'_>;
}

#[derive(Clone, Copy)]
pub enum Weight<'a> {
    Dense(ScaledTensorRef<'a>),
    Packed(&'a dyn PackedWeight),
    Unquantized(TensorRef<'a>),
}

impl<'a> Weight<'a> {
    #[inline]
    pub(super) fn storage(self) -> TensorRef<'a> {
        match self {
            Self::Dense(weight) => weight.codes(),
            Self::Packed(weight) => weight.parts().storage,
            Self::Unquantized(weight) => weight,
        }
    }

    #[inline]
    pub(super) fn shape(self) -> Shape {
        match self {
            Self::Packed(weight) => weight.parts().shape,
            _ => self.storage().shape(),
        }
    }

    /// How it is quantized, if it is.
    pub(super) fn scheme(self) -> Option<(Format, Granularity)> {
        match self {
            Self::Dense(weight) => Some((weight.format(), weight.granularity())),
            Self::Packed(weight) => Some((weight.parts().format, weight.parts().granularity)),
            Self::Unquantized(_) => None,
        }
    }
}

impl AsWeight for Tensor {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Unquantized(self.view())
    }
}

impl AsWeight for TensorRef<'_> {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Unquantized(*self)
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

impl AsWeight for Box<dyn FrozenWeight + '_> {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        (**self).as_weight()
    }
}

impl<W: PackedWeight> AsWeight for W {
    #[inline]
    fn as_weight(&self) -> Weight<'_> {
        Weight::Packed(self)
    }
}
