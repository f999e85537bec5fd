//! The host's access to a tensor's elements.

use std::{ptr, slice};

use super::Layout;
use crate::capture::refuse_during_capture;
use crate::error::{ensure, error};
use crate::gpu::{Fill, RowCopy};
use crate::{DType, Device, Element, Format, Result, Tensor, TensorMut, TensorRef};

impl Tensor {
    /// A copy of row-major `values`.
    ///
    /// # Errors
    ///
    /// If `values` does not fill `shape` exactly, and as for [`Tensor::zeros`].
    pub fn from_slice<T: Element>(
        device: &Device,
        values: &[T],
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let (dtype, shape) = (T::DTYPE, shape.as_ref());
        Self::upload("Tensor::from_slice", device, values, dtype, shape)
    }

    /// A copy of row-major FP8 `codes`.
    ///
    /// # Errors
    ///
    /// As for [`Tensor::from_slice`].
    pub fn from_codes(
        device: &Device,
        codes: &[u8],
        format: Format,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let (dtype, shape) = (format.into(), shape.as_ref());
        Self::upload("Tensor::from_codes", device, codes, dtype, shape)
    }

    pub(super) fn upload<T: Element>(
        op: &str,
        device: &Device,
        values: &[T],
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Layout::packed(op, dtype, shape)?.check_len(op, values.len())?;
        let mut tensor = Self::allocate(op, device, dtype, shape, Fill::Anything)?;
        tensor.copy_from_slice(values)?;
        Ok(tensor)
    }

    /// Copies the elements to the host.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// Copies the tensor to `device`.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.view().to_device(device)
    }

    /// Overwrites the elements in place, where graphs that use this tensor will see them.
    ///
    /// # Errors
    ///
    /// As for [`TensorMut::copy_from_slice`].
    pub fn copy_from_slice<T: Element>(&mut self, values: &[T]) -> Result<()> {
        self.view_mut().copy_from_slice(values)
    }
}

impl<'a> TensorRef<'a> {
    /// Copies the elements to the host, row by row. FP8 codes come as `u8`.
    ///
    /// It first waits for every stream on which an op has used the tensor. For the caller's own
    /// memory it knows of none, and waits for the device's default stream alone.
    ///
    /// # Errors
    ///
    /// If `T` is not the tensor's element type, during a capture, or if the queued work failed.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element::<T>("to_vec")?;
        self.download("to_vec")
    }

    /// Copies the elements, by way of the host, to a new tensor on `device`.
    ///
    /// # Errors
    ///
    /// If either side is out of memory, during a capture, or if the queued work failed.
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        match self.dtype() {
            DType::F32 => self.copy_as::<f32>(device),
            DType::F16 => self.copy_as::<half::f16>(device),
            DType::BF16 => self.copy_as::<half::bf16>(device),
            DType::I32 => self.copy_as::<i32>(device),
            DType::I64 => self.copy_as::<i64>(device),
            DType::U32 => self.copy_as::<u32>(device),
            DType::U64 => self.copy_as::<u64>(device),
            _ => self.copy_as::<u8>(device),
        }
    }

    fn copy_as<T: Element>(&self, device: &Device) -> Result<Tensor> {
        let values = self.download::<T>("to_device")?;
        Tensor::upload("to_device", device, &values, self.dtype(), &self.shape())
    }

    fn download<T: Element>(&self, op: &str) -> Result<Vec<T>> {
        let mut values = Vec::<T>::new();
        (values.try_reserve_exact(self.len()))
            .map_err(|_| error!(OutOfMemory, op => "out of memory on the host for {self:?}"))?;
        let from = (self.data.cast_const(), self.layout.pitch());
        // SAFETY: the vector has room for the packed rows, and the copy fills them.
        unsafe {
            self.transfer(
                op,
                from,
                (values.as_mut_ptr().cast(), self.layout.row_bytes()),
            )?;
            values.set_len(self.len());
        }
        Ok(values)
    }

    /// Copies the rows from one pointer and pitch to another, once queued work is done with them.
    ///
    /// # Safety
    ///
    /// One end is this view. The other is as many rows of other memory, on the host.
    unsafe fn transfer(
        &self,
        op: &str,
        from: (*const u8, usize),
        to: (*mut u8, usize),
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let (rows, row_bytes) = match self.is_packed() {
            true => (1, self.layout.span()),
            false => (self.rows(), self.layout.row_bytes()),
        };
        let copy = RowCopy {
            from,
            to,
            rows,
            row_bytes,
        };
        refuse_during_capture(op, self.device)?;
        let Some(gpu) = self.device.gpu() else {
            for (from, to) in copy.each_row() {
                // SAFETY: the caller vouches for both ends.
                unsafe { ptr::copy_nonoverlapping(from, to, copy.row_bytes) };
            }
            return Ok(());
        };
        for stream in self
            .owner
            .map_or_else(|| vec![gpu.default_stream()], |owner| owner.streams())
        {
            if gpu.primary().is_capturing(stream)? {
                return Err(error!(
                    Unsupported,
                    op => "not allowed during the capture of a stream that uses {self:?}"
                ));
            }
            gpu.primary().synchronize(stream)?;
        }
        // SAFETY: the caller vouches for both ends.
        unsafe { gpu.allocator().copy(&copy) }
    }

    fn holds<T: Element>(&self) -> bool {
        T::DTYPE == self.dtype() || (T::DTYPE == DType::U8 && self.dtype().format().is_some())
    }

    fn check_element<T: Element>(&self, op: &str) -> Result<()> {
        ensure!(
            self.holds::<T>(),
            op => "the host's elements must match the tensor's {}, but they are {}",
            self.dtype(),
            T::DTYPE
        );
        Ok(())
    }

    /// One row of a tensor on the CPU. Panics on another device, element type, or out of bounds.
    #[doc(hidden)]
    #[inline]
    pub fn host_row<T: Element>(&self, row: usize) -> &'a [T] {
        // SAFETY: the row is initialized host memory, which is borrowed for `'a`.
        unsafe { slice::from_raw_parts(self.host_row_start(row), self.cols()) }
    }

    /// All elements of a packed tensor on the CPU. Panics like `host_row`, and if there are gaps.
    #[doc(hidden)]
    pub fn host_slice<T: Element>(&self) -> &'a [T] {
        assert!(self.is_packed());
        match self.is_empty() {
            true => &[],
            // SAFETY: as in `host_row`, and the rows are adjacent.
            false => unsafe { slice::from_raw_parts(self.host_row_start(0), self.len()) },
        }
    }

    #[inline]
    fn host_row_start<T: Element>(&self, row: usize) -> *mut T {
        assert!(self.device.is_cpu() && self.holds::<T>() && row < self.rows());
        match self.cols() {
            0 => ptr::dangling_mut(),
            _ => self.data.wrapping_add(row * self.layout.pitch()).cast(),
        }
    }
}

impl TensorMut<'_> {
    /// Overwrites the elements with row-major `values`. FP8 codes come as `u8`.
    ///
    /// It first waits as [`TensorRef::to_vec`] does. When it returns, every stream sees the values.
    ///
    /// # Errors
    ///
    /// If `values` has another element type or length, during a capture, or if queued work failed.
    pub fn copy_from_slice<T: Element>(&mut self, values: &[T]) -> Result<()> {
        const OP: &str = "copy_from_slice";
        let view = self.0;
        view.check_element::<T>(OP)?;
        view.layout.check_len(OP, values.len())?;
        let from = (values.as_ptr().cast(), view.layout.row_bytes());
        // SAFETY: `values` has the view's size, and cannot alias a view that is borrowed mutably.
        unsafe { view.transfer(OP, from, (view.data, view.layout.pitch())) }
    }

    /// As [`TensorRef::host_row`], for writing.
    #[doc(hidden)]
    #[inline]
    pub fn host_row_mut<T: Element>(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the row is initialized host memory, which `self` borrows exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.host_row_start(row), self.cols()) }
    }

    /// Every row at once, to share out among threads.
    #[doc(hidden)]
    pub fn host_rows_mut<T: Element>(&mut self) -> impl ExactSizeIterator<Item = &mut [T]> {
        let view = &self.0;
        // SAFETY: as in `host_row_mut`. Rows do not overlap, and each is handed out once.
        (0..view.rows())
            .map(|row| unsafe { slice::from_raw_parts_mut(view.host_row_start(row), view.cols()) })
    }
}
