//! Memory that changes its owner.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, DevicePtrMut};

use super::{len_as, slice_len, wrap};
use crate::buffer::{Buffer, Tenure};
use crate::capture::refuse_during_capture;
use crate::error::{ensure, error, in_op};
use crate::tensor::Layout;
use crate::{DType, Device, Element, Result, Stream, Tensor};

impl Tensor {
    /// Takes over the memory of `slice`, as packed rows, with no copy and no synchronization.
    ///
    /// `T` is the element type of `dtype`, or `u8` for its bytes. Ops wait for the work that cudarc
    /// has queued on the slice. Unlike a [borrowed](Stream::borrow_cudarc) one, it is kept alive by
    /// the graphs that use it.
    ///
    /// ```
    /// use cudarc::driver::CudaSlice;
    /// use fp8_core::{DType, Device, Granularity, Result, ScaledTensor, Tensor};
    ///
    /// fn weight(gpu: &Device, codes: CudaSlice<u8>, scales: CudaSlice<f32>) -> Result<ScaledTensor> {
    ///     let codes = Tensor::from_cudarc(gpu, codes, DType::E4M3, [32, 64])?;
    ///     let scales = Tensor::from_cudarc(gpu, scales, DType::F32, [32, 1])?;
    ///     ScaledTensor::from_parts(codes, scales, Granularity::PerRow, DType::BF16)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `slice` is not on `device`, has another element type or does not fill `shape` exactly, or
    /// during a capture.
    pub fn from_cudarc<T: Element>(
        device: &Device,
        slice: CudaSlice<T>,
        dtype: DType,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        const OP: &str = "Tensor::from_cudarc";
        let source = wrap(OP, "slice", device, slice.stream())?;
        source.refuse_if_capturing(OP)?;
        refuse_during_capture(OP, device)?;
        let layout = Layout::packed(OP, dtype, shape.as_ref())?;
        let (shape, needed, len) = (layout.shape, len_as::<T>(OP, &layout)?, slice.len());
        ensure!(
            len == needed,
            OP, "slice" => "must have {needed} elements for {shape} of {dtype}, but it has {len}"
        );
        let data = ptr::without_provenance_mut(slice.leak() as usize);
        // SAFETY: `leak` gave the memory up, and made its stream wait for the others that used it.
        let buffer = Arc::new(unsafe { Buffer::adopt(data, &source, Tenure::Owned) });
        Ok(Self { buffer, layout })
    }

    /// Gives the memory to a slice on `stream`, with no copy and no synchronization.
    ///
    /// `T` is the tensor's element type, or `u8` for its bytes. cudarc's work on the slice waits for
    /// the ops that were queued on the tensor.
    ///
    /// # Errors
    ///
    /// As for [`as_cudarc`](crate::TensorRef::as_cudarc), if a [`Graph`](crate::Graph) still uses the
    /// tensor, or during a capture.
    pub fn into_cudarc<T: Element>(self, stream: &Stream) -> Result<CudaSlice<T>> {
        const OP: &str = "Tensor::into_cudarc";
        let owner = stream.require_cudarc(OP)?;
        refuse_during_capture(OP, stream.device())?;
        let len = slice_len::<T>(OP, &self.view(), stream)?;
        let buffer = Arc::try_unwrap(self.buffer).map_err(|_| {
            error!(
                InvalidArgument,
                OP, "tensor" => "is still used by a graph; drop that first, or use `as_cudarc`"
            )
        })?;
        stream.wait_for_users(OP, &buffer)?;
        let address = buffer.disown().addr() as u64;
        // SAFETY: the memory holds `len` elements, is from a pool that cudarc can free to, and is
        // used by nothing that `owner` does not wait for.
        let mut slice = unsafe { owner.upgrade_device_ptr(address, len) };
        // This records a write, for which cudarc's other streams will wait.
        drop(slice.device_ptr_mut(owner));
        Ok(slice)
    }
}

impl Stream {
    /// Makes this stream's later work wait for every stream that has used `buffer`.
    pub(super) fn wait_for_users(&self, op: &str, buffer: &Buffer) -> Result<()> {
        self.refuse_if_capturing(op)?;
        for raw in buffer.streams() {
            if raw != self.raw() {
                // SAFETY: the buffer keeps its users alive, and no tensor is used on the result.
                let user = unsafe { Self::from_raw(self.device(), raw.as_ptr()) };
                self.wait_for(&user).map_err(in_op(op))?;
            }
        }
        Ok(())
    }
}
