//! Borrowed scaled tensors.

use std::ops::RangeBounds;

use super::scaling::{Scaling, describe};
use crate::error::{ensure, error};
use crate::placement::overlap;
use crate::{DType, Granularity, Result, TensorMut, TensorRef};

/// A read-only view of codes and their scales.
#[derive(Clone, Copy, Debug)]
pub struct ScaledTensorRef<'a> {
    pub(super) codes: TensorRef<'a>,
    pub(super) scales: TensorRef<'a>,
    pub(super) scaling: Scaling,
}

describe!(ScaledTensorRef<'_>);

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
    /// If the range is out of bounds or cuts through 128 rows that share scales, or the tensor is
    /// scaled along its first axis and is not a matrix.
    pub fn slice_rows(self, rows: impl RangeBounds<usize>) -> Result<Self> {
        const OP: &str = "slice_rows";
        let all = self.codes.rows();
        let rows = self.codes.resolve(OP, &rows, all)?;
        let scales = match self.rows_per_scale(OP)? {
            None => self.scales.slice_rows(..)?,
            Some(block) => {
                let ends = [rows.start, rows.end];
                ensure!(
                    ends.iter()
                        .all(|&end| end == all || end.is_multiple_of(block)),
                    OP => "{} is scaled {}, so the range must begin and end at multiples of \
                     {block} or at {all}, but it is {rows:?}",
                    self.shape(),
                    self.granularity()
                );
                let [start, end] = ends.map(|end| end.div_ceil(block));
                self.scales.slice_rows(start..end)?
            }
        };
        Ok(Self {
            codes: self.codes.slice_rows(rows)?,
            scales,
            ..self
        })
    }

    /// How many adjacent flattened rows share their scales. `None` if all do.
    pub(super) fn rows_per_scale(&self, op: &str) -> Result<Option<usize>> {
        let (granularity, shape) = (self.granularity(), self.shape());
        if granularity == Granularity::FirstAxis && shape.len() != 2 {
            return Err(error!(
                Unsupported,
                op => "a tensor scaled {granularity} must be a matrix, but it is {shape}"
            ));
        }
        Ok(granularity.block_extent()[0])
    }
}

/// A writable view of codes and their scales.
#[derive(Debug)]
pub struct ScaledTensorMut<'a> {
    pub(super) codes: TensorMut<'a>,
    pub(super) scales: TensorMut<'a>,
    pub(super) scaling: Scaling,
}

describe!(ScaledTensorMut<'_>);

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
        ensure!(!overlap(&codes, &scales), "from_parts", "codes" => "must not overlap `scales`");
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
        self.narrow(|view| view.slice_rows(rows))
    }

    /// `select` must return a view of no other memory than it is given.
    pub(super) fn narrow(
        self,
        select: impl FnOnce(ScaledTensorRef<'a>) -> Result<ScaledTensorRef<'a>>,
    ) -> Result<Self> {
        let view = ScaledTensorRef {
            codes: self.codes.0,
            scales: self.scales.0,
            scaling: self.scaling,
        };
        select(view).map(Self::assume_exclusive)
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
