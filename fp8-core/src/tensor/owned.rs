//! Tensors that own their memory.

use std::sync::Arc;

use super::Layout;
use crate::buffer::{Buffer, Fill};
use crate::{DType, Device, Element, Format, Result, TensorMut, TensorRef};

/// A row-major array on one device.
///
/// Its leading axes flatten into rows. The rows of an FP8 tensor are padded to 16 bytes, so that
/// it can be a GEMM operand at any width. It may be dropped at any time, on any thread: the memory
/// is freed behind every stream that used it, once no [`Graph`](crate::Graph) needs it.
///
/// ```
/// use fp8_core::{Device, Tensor};
///
/// let x = Tensor::from_slice(&Device::cpu(), &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
/// assert_eq!(x.view().slice_cols(1..)?.to_vec::<f32>()?, [2.0, 3.0, 5.0, 6.0]);
/// # Ok::<(), fp8_core::Error>(())
/// ```
pub struct Tensor {
    buffer: Arc<Buffer>,
    layout: Layout,
}

impl Tensor {
    /// A tensor of zeros.
    ///
    /// # Errors
    ///
    /// If the size overflows, the device is out of memory, or during a capture.
    pub fn zeros(device: &Device, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate("Tensor::zeros", device, dtype, shape.as_ref(), Fill::Zeros)
    }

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
        Self::upload(
            "Tensor::from_slice",
            device,
            values,
            T::DTYPE,
            shape.as_ref(),
        )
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
        Self::upload(
            "Tensor::from_codes",
            device,
            codes,
            format.into(),
            shape.as_ref(),
        )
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

    #[inline]
    pub(super) fn layout(&self) -> &Layout {
        &self.layout
    }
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
