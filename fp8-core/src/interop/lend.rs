//! Tensors as slices that cudarc can use.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::slice_len;
use crate::{Element, Result, Stream, TensorMut, TensorRef};

/// A tensor's elements, which cudarc takes wherever it takes a `CudaView`: as a kernel's argument,
/// and in its copies and libraries. See [`TensorRef::as_cudarc`].
#[derive(Debug)]
pub struct CudarcView<'a, T> {
    address: CUdeviceptr,
    len: usize,
    stream: &'a Arc<CudaStream>,
    _elements: PhantomData<&'a [T]>,
}

/// [`CudarcView`], for writing. See [`TensorMut::as_cudarc_mut`].
#[derive(Debug)]
pub struct CudarcViewMut<'a, T>(CudarcView<'a, T>);

impl<'a> TensorRef<'a> {
    /// Views the tensor as a slice of its element type, or of `u8` for its bytes, with no copy.
    ///
    /// Launch your kernel on `stream`. The tensor's free then waits for it, and in a
    /// [capture](Stream::capture) the graph keeps the tensor alive. cudarc's own functions take the
    /// view on any stream, but block on another.
    ///
    /// ```
    /// use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
    /// use fp8_core::{Stream, Tensor};
    ///
    /// type Error = Box<dyn std::error::Error>;
    ///
    /// fn relu(stream: &Stream, kernel: &CudaFunction, x: &Tensor, y: &mut Tensor) -> Result<(), Error> {
    ///     let count = u32::try_from(x.len().min(y.len()))?;
    ///     let x = x.view().as_cudarc::<f32>(stream)?;
    ///     let mut y = y.view_mut().as_cudarc_mut::<f32>(stream)?;
    ///     let mut launch = stream.as_cudarc().ok_or("not cudarc's")?.launch_builder(kernel);
    ///     launch.arg(&x).arg(&mut y).arg(&count);
    ///     // SAFETY: the kernel takes these arguments, and stays within `count`.
    ///     unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// The tensor cannot be dropped while the view lives:
    ///
    /// ```compile_fail,E0505
    /// fn drop_early(stream: &fp8_core::Stream, x: fp8_core::Tensor) {
    ///     let view = x.view().as_cudarc::<f32>(stream);
    ///     drop(x);
    ///     drop(view);
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `stream` does not come from cudarc or is on another device, `T` is of another type, or the
    /// rows have gaps.
    pub fn as_cudarc<T: Element>(self, stream: &'a Stream) -> Result<CudarcView<'a, T>> {
        const OP: &str = "as_cudarc";
        let view = CudarcView {
            address: self.data.addr() as CUdeviceptr,
            stream: stream.require_cudarc(OP)?,
            len: slice_len::<T>(OP, &self, stream)?,
            _elements: PhantomData,
        };
        if let Some(owner) = self.owner {
            stream.retain(owner);
        }
        Ok(view)
    }
}

impl<'a> TensorMut<'a> {
    /// [`TensorRef::as_cudarc`], for writing.
    ///
    /// # Errors
    ///
    /// As for that.
    pub fn as_cudarc_mut<T: Element>(self, stream: &'a Stream) -> Result<CudarcViewMut<'a, T>> {
        self.0.as_cudarc(stream).map(CudarcViewMut)
    }
}

impl<T> DeviceSlice<T> for CudarcView<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DevicePtr<T> for CudarcView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if *stream == **self.stream {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // The tensor does not know of this stream, so its work must end before the borrow does.
        stream.context().record_err(stream.join(self.stream));
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<T> DeviceSlice<T> for CudarcViewMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for CudarcViewMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for CudarcViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: it pushes the address, which is borrowed until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudarcView<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b CudarcView<'_, T>) -> &mut Self {
        self.arg(&view.address)
    }
}

// SAFETY: as for a view that is read.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudarcViewMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut CudarcViewMut<'_, T>) -> &mut Self {
        self.arg(&view.0.address)
    }
}
