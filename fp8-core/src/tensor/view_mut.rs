//! Mutably borrowed tensors.

use std::ffi::c_void;
use std::ops::RangeBounds;

use super::Layout;
use super::describe::describe;
use crate::{DType, Device, Element, Result, TensorRef};

/// A writable view of a [`Tensor`](crate::Tensor), a host slice, or the caller's device memory.
// The inner view is never handed out for `'a`, which would let it alias later writes.
pub struct TensorMut<'a>(pub(crate) TensorRef<'a>);

describe!(TensorMut<'_>);

impl<'a> TensorMut<'a> {
    /// Views row-major `values` as a tensor on the CPU.
    ///
    /// # Errors
    ///
    /// If `values` does not fill `shape` exactly.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        TensorRef::of_host(values, shape.as_ref()).map(Self)
    }

    /// Views the caller's memory, whose rows start `row_stride` elements apart.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::from_raw_parts`].
    ///
    /// # Safety
    ///
    /// As for [`TensorRef::from_raw_parts`]. The rows are also writable, and nothing else reads
    /// them while an op writes them.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: &'a Device,
        data: *mut c_void,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        row_stride: usize,
    ) -> Result<Self> {
        // SAFETY: the caller promises more than this needs.
        unsafe { TensorRef::from_raw_parts(device, data, dtype, shape, row_stride) }.map(Self)
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> &'a Device {
        self.0.device
    }

    /// The address of the first element, on its device. See [`TensorRef::as_ptr`].
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.0.data.cast()
    }

    /// Borrows the view for reading.
    #[inline]
    pub fn view(&self) -> TensorRef<'_> {
        self.0
    }

    /// Borrows the view for a shorter time, so that it can be used again afterwards.
    #[inline]
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut(self.0)
    }

    /// A range of the flattened rows, as a matrix.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds.
    pub fn slice_rows(self, rows: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice_rows(rows).map(Self)
    }

    /// A range of the last axis.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds.
    pub fn slice_cols(self, cols: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice_cols(cols).map(Self)
    }

    /// The flattened rows before `row`, and the rest, as two matrices.
    ///
    /// # Errors
    ///
    /// If `row` is out of bounds.
    pub fn split_at_row(self, row: usize) -> Result<(Self, Self)> {
        Ok((
            Self(self.0.slice_rows(..row)?),
            Self(self.0.slice_rows(row..)?),
        ))
    }

    /// The columns before `col`, and the rest.
    ///
    /// # Errors
    ///
    /// If `col` is out of bounds.
    pub fn split_at_col(self, col: usize) -> Result<(Self, Self)> {
        Ok((
            Self(self.0.slice_cols(..col)?),
            Self(self.0.slice_cols(col..)?),
        ))
    }

    /// The same elements under another shape.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::reshape`].
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// The same bits as another dtype, such as bytes as FP8 codes.
    ///
    /// # Errors
    ///
    /// If the two dtypes differ in size.
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        self.0.reinterpret(dtype).map(Self)
    }

    #[inline]
    fn layout(&self) -> &Layout {
        &self.0.layout
    }
}

impl<'a> From<&'a mut TensorMut<'_>> for TensorMut<'a> {
    #[inline]
    fn from(view: &'a mut TensorMut<'_>) -> Self {
        view.view_mut()
    }
}

impl<'a> From<&'a TensorMut<'_>> for TensorRef<'a> {
    #[inline]
    fn from(view: &'a TensorMut<'_>) -> Self {
        view.view()
    }
}
