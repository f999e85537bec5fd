//! Tensors that own their memory.

use std::sync::Arc;

use super::Layout;
use super::describe::describe;
use crate::buffer::Buffer;
use crate::gpu::Fill;
use crate::{DType, Device, Result, TensorMut, TensorRef};

/// A row-major array on one device.
///
/// Its leading axes flatten into rows. The rows of an FP8 tensor are padded to 16 bytes, so that
/// it can be a GEMM operand at any width. It may be dropped at any time, on any thread: the memory
/// is freed once every stream has finished with it, and no [`Graph`](crate::Graph) needs it.
///
/// ```
/// use fp8_core::{Device, Tensor};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// assert_eq!(x.view().slice_cols(1..)?.to_vec::<f32>()?, [2.0, 3.0, 5.0, 6.0]);
/// # Ok::<(), fp8_core::Error>(())
/// ```
pub struct Tensor {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) layout: Layout,
}

describe!(Tensor);

impl Tensor {
    /// A tensor of zeros.
    ///
    /// # Errors
    ///
    /// If the size overflows, the device is out of memory, or during a capture.
    pub fn zeros(device: &Device, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate("Tensor::zeros", device, dtype, shape.as_ref(), Fill::Zeros)
    }

    pub(crate) fn allocate(
        op: &str,
        device: &Device,
        dtype: DType,
        shape: &[usize],
        fill: Fill,
    ) -> Result<Self> {
        let layout = Layout::padded(op, dtype, shape)?;
        let buffer = Arc::new(Buffer::new(op, device, layout.rows * layout.pitch(), fill)?);
        Ok(Self { buffer, layout })
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> &Device {
        self.buffer.device()
    }

    /// Borrows the tensor.
    #[inline]
    pub fn view(&self) -> TensorRef<'_> {
        TensorRef {
            device: self.device(),
            owner: Some(&self.buffer),
            data: self.buffer.data(),
            layout: self.layout,
        }
    }

    /// Borrows the tensor for writing.
    #[inline]
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut(self.view())
    }

    /// The same memory under another shape.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::reshape`].
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = self.layout.reshaped("reshape", shape.as_ref())?;
        Ok(Self { layout, ..self })
    }

    #[inline]
    fn layout(&self) -> &Layout {
        &self.layout
    }
}

/// A tensor for an op to fill. On a GPU it is not zeroed.
pub fn new_output(
    op: &str,
    device: &Device,
    dtype: DType,
    shape: impl AsRef<[usize]>,
) -> Result<Tensor> {
    Tensor::allocate(op, device, dtype, shape.as_ref(), Fill::Anything)
}

impl<'a> From<&'a Tensor> for TensorRef<'a> {
    #[inline]
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for TensorMut<'a> {
    #[inline]
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}
