//! Borrowed scaled tensors.

use std::ops::RangeBounds;

use super::Scaling;
use crate::plumbing::{ensure, error, overlap};
use crate::{DType, Granularity, Result, TensorMut, TensorRef};

/// A read-only view of codes and their scales.
#[derive(Clone, Copy, Debug)]
pub struct ScaledTensorRef<'a> {
    pub(super) codes: TensorRef<'a>,
    pub(super) scales: TensorRef<'a>,
    pub(super) scaling: Scaling,
}

impl<'a> ScaledTensorRef<'a> {
    /// Joins views of codes and scales.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensor::from_parts`](crate::ScaledTensor::from_parts).
    #[inline]
    pub fn from_parts(
        codes: impl Into<TensorRef<'a>>,
        scales: impl Into<TensorRef<'a>>,
        granularity: Granularity,
        original: DType,
    ) -> Result<Self> {
        let (codes, scales) = (codes.into(), scales.into());
        let (scaling, shape) = Scaling::of(codes, scales, granularity, original)?;
        Ok(Self {
            codes,
            scales: scales.reshape(shape)?,
            scaling,
        })
    }

    /// The FP8 codes.
    #[inline]
    pub fn codes(&self) -> TensorRef<'a> {
        self.codes
    }

    /// The scales, in the shape [`Granularity::scales_shape`].
    #[inline]
    pub fn scales(&self) -> TensorRef<'a> {
        self.scales
    }

    /// A range of the flattened rows, as a matrix, with their scales.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds, or a block of scales covers several rows but not the tensor.
    pub fn slice_rows(self, rows: impl RangeBounds<usize>) -> Result<Self> {
        let rows = (rows.start_bound().cloned(), rows.end_bound().cloned());
        let codes = self.codes.slice_rows(rows)?;
        let scales = match self.granularity() {
            Granularity::PerTensor => self.scales.slice_rows(..)?,
            Granularity::PerRow | Granularity::Group1x128 => self.scales.slice_rows(rows)?,
            other => {
                return Err(error!(
                    Unsupported,
                    "slice_rows: scales must be per tensor, row or 1×128 group, but they are {other}"
                ));
            }
        };
        Ok(Self {
            codes,
            scales,
            ..self
        })
    }
}

/// A writable view of codes and their scales.
#[derive(Debug)]
pub struct ScaledTensorMut<'a> {
    pub(super) codes: TensorMut<'a>,
    pub(super) scales: TensorMut<'a>,
    pub(super) scaling: Scaling,
}

impl<'a> ScaledTensorMut<'a> {
    /// Joins writable views of codes and scales.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensor::from_parts`](crate::ScaledTensor::from_parts), and if they overlap.
    #[inline]
    pub fn from_parts(
        codes: impl Into<TensorMut<'a>>,
        scales: impl Into<TensorMut<'a>>,
        granularity: Granularity,
        original: DType,
    ) -> Result<Self> {
        let (codes, scales) = (codes.into().0, scales.into().0);
        let view = ScaledTensorRef::from_parts(codes, scales, granularity, original)?;
        ensure!(
            !overlap(&codes, &scales),
            "from_parts: `codes` must not overlap `scales`"
        );
        Ok(Self::assume_exclusive(view))
    }

    /// `view` must have been made from writable views that are given up.
    #[inline]
    fn assume_exclusive(view: ScaledTensorRef<'a>) -> Self {
        Self {
            codes: TensorMut(view.codes),
            scales: TensorMut(view.scales),
            scaling: view.scaling,
        }
    }

    /// The codes and the scales.
    #[inline]
    pub fn into_parts(self) -> (TensorMut<'a>, TensorMut<'a>) {
        (self.codes, self.scales)
    }

    /// Borrows the view for reading.
    #[inline]
    pub fn view(&self) -> ScaledTensorRef<'_> {
        ScaledTensorRef {
            codes: self.codes.view(),
            scales: self.scales.view(),
            scaling: self.scaling,
        }
    }

    /// Borrows the view for a shorter time, so that it can be used again afterwards.
    #[inline]
    pub fn view_mut(&mut self) -> ScaledTensorMut<'_> {
        ScaledTensorMut::assume_exclusive(self.view())
    }

    /// A range of the flattened rows, as a matrix, with their scales.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensorRef::slice_rows`].
    pub fn slice_rows(self, rows: impl RangeBounds<usize>) -> Result<Self> {
        let Self {
            codes: TensorMut(codes),
            scales: TensorMut(scales),
            scaling,
        } = self;
        ScaledTensorRef {
            codes,
            scales,
            scaling,
        }
        .slice_rows(rows)
        .map(Self::assume_exclusive)
    }
}

impl<'a> From<&ScaledTensorRef<'a>> for ScaledTensorRef<'a> {
    #[inline]
    fn from(view: &ScaledTensorRef<'a>) -> Self {
        *view
    }
}

impl<'a> From<&'a ScaledTensorMut<'_>> for ScaledTensorRef<'a> {
    #[inline]
    fn from(view: &'a ScaledTensorMut<'_>) -> Self {
        view.view()
    }
}

impl<'a> From<&'a mut ScaledTensorMut<'_>> for ScaledTensorMut<'a> {
    #[inline]
    fn from(view: &'a mut ScaledTensorMut<'_>) -> Self {
        view.view_mut()
    }
}
