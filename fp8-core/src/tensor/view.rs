//! Borrowed tensors.

use std::ffi::c_void;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::Layout;
use super::describe::describe;
use crate::buffer::Buffer;
use crate::device::CPU;
use crate::error::ensure;
use crate::{DType, Device, Element, Result, Shape};

/// A read-only view of a [`Tensor`](crate::Tensor), a host slice, or the caller's device memory.
///
/// To make or slice one allocates nothing.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    pub(crate) device: &'a Device,
    /// `None` if the memory is not ours to free.
    pub(crate) owner: Option<&'a Arc<Buffer>>,
    pub(crate) data: *mut u8,
    pub(crate) layout: Layout,
}

// SAFETY: a view is a borrow of plain numbers, like a slice.
unsafe impl Send for TensorRef<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for TensorRef<'_> {}

describe!(TensorRef<'_>);

impl<'a> TensorRef<'a> {
    /// Views row-major `values` as a tensor on the CPU.
    ///
    /// # Errors
    ///
    /// If `values` does not fill `shape` exactly.
    pub fn from_slice<T: Element>(values: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::of_host(std::ptr::from_ref(values).cast_mut(), shape.as_ref())
    }

    pub(super) fn of_host<T: Element>(values: *mut [T], shape: &[usize]) -> Result<Self> {
        let layout = Layout::packed("from_slice", T::DTYPE, shape)?;
        layout.check_len("from_slice", values.len())?;
        Ok(Self {
            device: &CPU,
            owner: None,
            data: values.cast(),
            layout,
        })
    }

    /// Views the caller's memory, whose rows start `row_stride` elements apart.
    ///
    /// # Errors
    ///
    /// If `row_stride` is less than the last axis, the size overflows, or `data` is null or not
    /// aligned to an element. An empty tensor may have any `data`.
    ///
    /// # Safety
    ///
    /// Every row is initialized memory of `device`. It stays allocated, and nothing writes it while
    /// an op reads it, for `'a` and until all work that uses the view has run. That includes each
    /// replay of a graph that captured it.
    #[inline]
    pub unsafe fn from_raw_parts(
        device: &'a Device,
        data: *const c_void,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        row_stride: usize,
    ) -> Result<Self> {
        const OP: &str = "from_raw_parts";
        let shape = Shape::new(OP, shape.as_ref())?;
        let layout = Layout::strided(OP, dtype, shape, row_stride)?;
        if layout.len() > 0 {
            let (address, size) = (data.addr(), dtype.size());
            ensure!(address != 0, OP, "data" => "must not be null for a tensor of {shape}");
            ensure!(
                address.is_multiple_of(size),
                OP, "data" => "must be aligned to the {size} bytes of {dtype}, but it is {data:p}"
            );
            ensure!(
                address.checked_add(layout.span()).is_some(),
                OP => "a tensor of {shape} at {data:p} overflows the address space"
            );
        }
        Ok(Self {
            device,
            owner: None,
            data: data.cast_mut().cast(),
            layout,
        })
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// The address of the first element, on its device.
    ///
    /// The free of a [`Tensor`](crate::Tensor) does not wait for the caller's own work on it.
    #[inline]
    pub fn as_ptr(&self) -> *const c_void {
        self.data.cast()
    }

    /// A range of the flattened rows, as a matrix.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds.
    pub fn slice_rows(mut self, rows: impl RangeBounds<usize>) -> Result<Self> {
        let rows = self.resolve("slice_rows", &rows, self.rows())?;
        self.data = self.data.wrapping_add(rows.start * self.layout.pitch());
        self.layout.rows = rows.len();
        self.layout.shape = Shape::of([rows.len(), self.cols()]);
        Ok(self)
    }

    /// A range of the last axis.
    ///
    /// # Errors
    ///
    /// If the range is out of bounds.
    pub fn slice_cols(mut self, cols: impl RangeBounds<usize>) -> Result<Self> {
        let cols = self.resolve("slice_cols", &cols, self.cols())?;
        self.data = self.data.wrapping_add(cols.start * self.dtype().size());
        self.layout.cols = cols.len();
        self.layout.shape = self.shape().with_cols(cols.len());
        Ok(self)
    }

    /// The same elements under another shape.
    ///
    /// # Errors
    ///
    /// If the number of elements differs, or the last axis does and the rows have gaps.
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = self.layout.reshaped("reshape", shape.as_ref())?;
        Ok(Self { layout, ..self })
    }

    /// The same bits as another dtype, such as bytes as FP8 codes.
    ///
    /// # Errors
    ///
    /// If the two dtypes differ in size.
    pub fn reinterpret(mut self, dtype: DType) -> Result<Self> {
        let own = self.dtype();
        ensure!(
            own.size() == dtype.size(),
            "reinterpret" => "{own} and {dtype} must have one size"
        );
        self.layout.dtype = dtype;
        Ok(self)
    }

    #[inline]
    fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn resolve(
        &self,
        op: &str,
        range: &impl RangeBounds<usize>,
        len: usize,
    ) -> Result<Range<usize>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        ensure!(
            start <= end && end <= len,
            op => "the range must lie in 0..{len} for a tensor of {}, but it is {start}..{end}",
            self.shape()
        );
        Ok(start..end)
    }
}

impl<'a> From<&TensorRef<'a>> for TensorRef<'a> {
    #[inline]
    fn from(view: &TensorRef<'a>) -> Self {
        *view
    }
}
