//! Scaled tensors that own their memory.

use super::scaling::{Scaling, describe};
use crate::{
    DType, Device, Format, Granularity, Result, ScaledTensorMut, ScaledTensorRef, Tensor, TensorRef,
};

/// FP8 codes and their f32 scales: `real = code × scale`.
///
/// ```
/// use fp8_core::{DType, Device, Format, Granularity, ScaledTensor, Tensor};
///
/// let cpu = Device::cpu();
/// let codes = Tensor::from_codes(&cpu, &[0x38; 32], Format::E4M3, [2, 16])?;
/// let scales = Tensor::from_slice(&cpu, &[0.5f32, 2.0], [2])?;
/// let weight = ScaledTensor::from_parts(codes, scales, Granularity::PerRow, DType::BF16)?;
/// assert_eq!(weight.scales().shape(), [2, 1]);
/// # Ok::<(), fp8_core::Error>(())
/// ```
#[derive(Debug)]
pub struct ScaledTensor {
    pub(super) codes: Tensor,
    pub(super) scales: Tensor,
    pub(super) scaling: Scaling,
}

describe!(ScaledTensor);

impl ScaledTensor {
    /// Joins codes and scales. `original` is the dtype that dequantizing gives by default.
    ///
    /// The scales have the shape [`Granularity::scales_shape`], or that flattened to a matrix or
    /// a vector. A single scale may have any shape.
    ///
    /// # Errors
    ///
    /// If the codes are not FP8, the scales are not packed f32 of such a shape, the two are on
    /// different devices, or `original` is not f32, f16 or bf16.
    pub fn from_parts(
        codes: Tensor,
        scales: Tensor,
        granularity: Granularity,
        original: DType,
    ) -> Result<Self> {
        let (scaling, shape) = Scaling::of(codes.view(), scales.view(), granularity, original)?;
        Ok(Self {
            codes,
            scales: scales.reshape(shape)?,
            scaling,
        })
    }

    /// Codes and scales of zero, for an `_into` op to fill.
    ///
    /// # Errors
    ///
    /// As for [`Tensor::zeros`], and if `original` is not f32, f16 or bf16.
    pub fn zeros(
        device: &Device,
        format: Format,
        shape: impl AsRef<[usize]>,
        granularity: Granularity,
        original: DType,
    ) -> Result<Self> {
        let codes = Tensor::zeros(device, format.into(), shape)?;
        let scales = Tensor::zeros(device, DType::F32, granularity.scales_shape(codes.shape()))?;
        Self::from_parts(codes, scales, granularity, original)
    }

    /// The codes and the scales.
    pub fn into_parts(self) -> (Tensor, Tensor) {
        (self.codes, self.scales)
    }

    /// The FP8 codes.
    pub fn codes(&self) -> TensorRef<'_> {
        self.codes.view()
    }

    /// The scales, in the shape [`Granularity::scales_shape`].
    pub fn scales(&self) -> TensorRef<'_> {
        self.scales.view()
    }

    /// Borrows the tensor.
    #[inline]
    pub fn view(&self) -> ScaledTensorRef<'_> {
        ScaledTensorRef {
            codes: self.codes.view(),
            scales: self.scales.view(),
            scaling: self.scaling,
        }
    }

    /// Borrows the tensor for writing.
    #[inline]
    pub fn view_mut(&mut self) -> ScaledTensorMut<'_> {
        ScaledTensorMut {
            codes: self.codes.view_mut(),
            scales: self.scales.view_mut(),
            scaling: self.scaling,
        }
    }

    /// Copies the codes and the scales to `device`.
    ///
    /// # Errors
    ///
    /// As for [`TensorRef::to_device`].
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(Self {
            codes: self.codes.to_device(device)?,
            scales: self.scales.to_device(device)?,
            scaling: self.scaling,
        })
    }
}

impl<'a> From<&'a ScaledTensor> for ScaledTensorRef<'a> {
    #[inline]
    fn from(tensor: &'a ScaledTensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut ScaledTensor> for ScaledTensorMut<'a> {
    #[inline]
    fn from(tensor: &'a mut ScaledTensor) -> Self {
        tensor.view_mut()
    }
}
