//! The host's access to a tensor's elements.

use std::{ptr, slice};

use crate::gpu::RowCopy;
use crate::graph::refuse_during_capture;
use crate::plumbing::{check_placement, ensure, error, new_output};
use crate::{DType, Device, Element, Result, Stream, Tensor, TensorMut, TensorRef};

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
            DType::U32 => self.copy_as::<u32>(device),
            DType::U64 => self.copy_as::<u64>(device),
            _ => self.copy_as::<u8>(device),
        }
    }

    /// A copy within the device, made once `stream` is idle. It waits for no other stream.
    #[doc(hidden)]
    pub fn duplicate(&self, stream: &Stream) -> Result<Tensor> {
        const OP: &str = "duplicate";
        check_placement(OP, stream, &[("tensor", Some(self))], &[])?;
        let Some(gpu) = self.device.gpu().filter(|_| !self.is_empty()) else {
            return self.to_device(self.device);
        };
        stream.synchronize()?;
        let tensor = new_output(OP, self.device, self.dtype(), self.shape())?;
        let copy = RowCopy {
            from: (self.data, self.layout.pitch()),
            to: (tensor.view().data, tensor.layout().pitch()),
            rows: self.rows(),
            row_bytes: self.layout.row_bytes(),
        };
        // SAFETY: both ends have these rows, and the second is new.
        unsafe { gpu.copy(&copy) }?;
        Ok(tensor)
    }

    fn copy_as<T: Element>(&self, device: &Device) -> Result<Tensor> {
        let values = self.download::<T>("to_device")?;
        Tensor::upload("to_device", device, &values, self.dtype(), &self.shape())
    }

    fn download<T: Element>(&self, op: &str) -> Result<Vec<T>> {
        let mut values = Vec::<T>::new();
        (values.try_reserve_exact(self.len()))
            .map_err(|_| error!(OutOfMemory, "{op}: out of memory on the host for {self:?}"))?;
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
        let Some(gpu) = self.device.gpu() else {
            for (from, to) in copy.each_row() {
                // SAFETY: the caller vouches for both ends.
                unsafe { ptr::copy_nonoverlapping(from, to, copy.row_bytes) };
            }
            return Ok(());
        };
        refuse_during_capture(op)?;
        for stream in self
            .owner
            .map_or_else(|| vec![gpu.default_stream()], |owner| owner.streams())
        {
            if gpu.is_capturing(stream)? {
                return Err(error!(
                    Unsupported,
                    "{op}: not allowed during the capture of a stream that uses {self:?}"
                ));
            }
            gpu.synchronize(stream)?;
        }
        // SAFETY: the caller vouches for both ends.
        unsafe { gpu.copy(&copy) }
    }

    fn holds<T: Element>(&self) -> bool {
        T::DTYPE == self.dtype() || (T::DTYPE == DType::U8 && self.dtype().format().is_some())
    }

    fn check_element<T: Element>(&self, op: &str) -> Result<()> {
        ensure!(
            self.holds::<T>(),
            "{op}: the host's elements must match the tensor's {}, but they are {}",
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
        // SAFETY: as in `host_row`, and the rows are adjacent.
        unsafe { slice::from_raw_parts(self.host_slice_start(), self.len()) }
    }

    #[inline]
    fn host_row_start<T: Element>(&self, row: usize) -> *mut T {
        assert!(self.device.is_cpu() && self.holds::<T>() && row < self.rows());
        match self.cols() {
            0 => ptr::dangling_mut(),
            _ => self.data.wrapping_add(row * self.layout.pitch()).cast(),
        }
    }

    fn host_slice_start<T: Element>(&self) -> *mut T {
        assert!(self.is_packed());
        if self.is_empty() {
            ptr::dangling_mut()
        } else {
            self.host_row_start(0)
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

    /// As [`TensorRef::host_slice`], for writing.
    #[doc(hidden)]
    pub fn host_slice_mut<T: Element>(&mut self) -> &mut [T] {
        // SAFETY: as in `host_row_mut`, and the rows are adjacent.
        unsafe { slice::from_raw_parts_mut(self.0.host_slice_start(), self.len()) }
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
