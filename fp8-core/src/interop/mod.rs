//! cudarc's streams and slices, in and out with no copy.

mod borrow;
mod lend;
mod own;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

pub use self::borrow::CudarcScope;
pub use self::lend::{CudarcView, CudarcViewMut};
use crate::error::{ensure, error};
use crate::placement::check_placement;
use crate::tensor::Layout;
use crate::{DType, Device, Element, Result, Stream, TensorRef};

impl Stream {
    /// Wraps a stream of cudarc, at no more cost than cloning it and the device.
    ///
    /// | to | use |
    /// |---|---|
    /// | run ops on cudarc's slices | [`Stream::borrow_cudarc`] |
    /// | run cudarc's kernels and copies on tensors | [`TensorRef::as_cudarc`], [`TensorMut::as_cudarc_mut`](crate::TensorMut::as_cudarc_mut) |
    /// | move memory from one library to the other | [`Tensor::from_cudarc`](crate::Tensor::from_cudarc), [`Tensor::into_cudarc`](crate::Tensor::into_cudarc) |
    /// | record both libraries' work in one graph | [`Stream::capture`] |
    ///
    /// Work on this stream and on the device's [default stream](Device::default_stream) runs in
    /// order if the two share a tensor. Ops refuse the stream while cudarc's own `begin_capture` is
    /// open, since that graph would not keep their tensors alive.
    ///
    /// A tensor keeps each stream that has used it alive, since its free must wait for them. So reuse
    /// a few streams, and do not make one for each request.
    ///
    /// # Errors
    ///
    /// If `stream` is not of the primary context of `device`.
    pub fn from_cudarc(device: &Device, stream: &Arc<CudaStream>) -> Result<Self> {
        wrap("Stream::from_cudarc", "stream", device, stream)
    }

    /// The stream that [`from_cudarc`](Self::from_cudarc) wrapped. That of a capture has it too.
    pub fn as_cudarc(&self) -> Option<&Arc<CudaStream>> {
        self.cudarc.as_ref()
    }

    fn require_cudarc(&self, op: &str) -> Result<&Arc<CudaStream>> {
        self.as_cudarc().ok_or_else(|| {
            error!(
                InvalidArgument,
                op, "stream" => "must come from `Stream::from_cudarc`, but it is {self:?}"
            )
        })
    }
}

/// `name` is the argument that `stream` came with.
fn wrap(op: &str, name: &str, device: &Device, stream: &Arc<CudaStream>) -> Result<Stream> {
    check_context(op, name, device, stream.context())?;
    // SAFETY: the context is right, and each buffer that is used on the stream holds it alive.
    // `check_placement` refuses it during a capture that is not ours.
    let mut wrapped = unsafe { Stream::from_raw(device, stream.cu_stream().cast()) };
    wrapped.cudarc = Some(Arc::clone(stream));
    Ok(wrapped)
}

fn check_context(op: &str, name: &str, device: &Device, context: &CudaContext) -> Result<()> {
    let ordinal = context.ordinal();
    ensure!(
        device.ordinal() == Some(ordinal),
        op, name => "must be on {device}, but it is on cuda:{ordinal}"
    );
    ensure!(
        (device.gpu()).is_some_and(|gpu| gpu.primary().is(context.cu_ctx())),
        op, name => "must belong to the primary context of {device}, which `CudaContext::new` \
         opens, but it belongs to another"
    );
    Ok(())
}

/// The length of `tensor` as a slice of `T` on `stream`.
fn slice_len<T: Element>(op: &str, tensor: &TensorRef, stream: &Stream) -> Result<usize> {
    check_placement(op, stream, &[("tensor", Some(tensor))], &[])?;
    ensure!(
        tensor.is_packed(),
        op, "tensor" => "must have no gaps between its rows, but it is {} with a row stride of {}; \
         copy it into a slice with `copy_into`",
        tensor.shape(),
        tensor.row_stride()
    );
    len_as::<T>(op, &tensor.layout)
}

/// The length of packed rows as a slice of `T`.
fn len_as<T: Element>(op: &str, layout: &Layout) -> Result<usize> {
    ensure!(
        [layout.dtype, DType::U8].contains(&T::DTYPE),
        op => "the slice's elements must be the tensor's {} or bytes, but they are {}",
        layout.dtype,
        T::DTYPE
    );
    Ok(layout.span() / size_of::<T>())
}
