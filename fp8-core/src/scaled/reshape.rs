//! Other shapes for the same codes and scales.

use super::granularity::BLOCK;
use crate::error::ensure;
use crate::tensor::{OPERAND_ALIGNMENT, new_output};
use crate::{
    DType, Granularity, Result, ScaledTensor, ScaledTensorMut, ScaledTensorRef, Shape, Tensor,
    TensorRef,
};

const OP: &str = "reshape";

impl ScaledTensorRef<'_> {
    /// The same memory under another shape, in which every value keeps its scale.
    ///
    /// | granularity | the new shape keeps |
    /// |---|---|
    /// | `PerTensor` | nothing in particular |
    /// | `FirstAxis` | the first axis |
    /// | `Group1x128` | the last axis, unless both are multiples of 128 |
    /// | the others | the last axis |
    ///
    /// # Errors
    ///
    /// If it does not, and as for [`TensorRef::reshape`].
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = self.check_reshape(shape.as_ref())?;
        Ok(Self {
            codes: self.codes.reshape(shape)?,
            scales: (self.scales).reshape(self.granularity().scales_shape(shape))?,
            ..self
        })
    }

    fn check_reshape(&self, sizes: &[usize]) -> Result<Shape> {
        let (granularity, from, to) = (self.granularity(), self.shape(), Shape::new(OP, sizes)?);
        let ((rows, cols), old_cols) = (to.flattened(), self.codes.cols());
        ensure!(
            rows.checked_mul(cols) == Some(self.codes.len()),
            OP => "{from} and {to} must have as many elements"
        );
        let (keeps_scales, rule) = match granularity {
            Granularity::PerTensor => return Ok(to),
            Granularity::FirstAxis => (from.first() == to.first(), "the first axis"),
            Granularity::Group1x128 => (
                cols == old_cols || (cols.is_multiple_of(BLOCK) && old_cols.is_multiple_of(BLOCK)),
                "the last axis, or a multiple of 128 in it",
            ),
            _ => (cols == old_cols, "the last axis"),
        };
        ensure!(
            keeps_scales,
            OP => "{from} scaled {granularity} must keep {rule}, or values would change their \
             scales, but the new shape is {to}"
        );
        Ok(to)
    }
}

impl ScaledTensorMut<'_> {
    /// The same memory under another shape.
    ///
    /// # Errors
    ///
    /// As for [`ScaledTensorRef::reshape`].
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.narrow(|view| view.reshape(shape))
    }
}

impl ScaledTensor {
    /// The same values under another shape, by the rules of [`ScaledTensorRef::reshape`].
    ///
    /// Rows are padded to 16 bytes. So if the last axis changes, and either size is not a multiple
    /// of 16, the codes are copied, on the default stream.
    ///
    /// ```
    /// use fp8_core::{DType, Device, Format, Granularity, ScaledTensor};
    ///
    /// let (cpu, first_axis) = (Device::cpu(), Granularity::FirstAxis);
    /// let x = ScaledTensor::zeros(&cpu, Format::E4M3, [3, 5, 7], first_axis, DType::BF16)?;
    /// assert!(x.view().reshape([15, 7]).is_err());
    /// assert_eq!(x.reshape([3, 35])?.scales().shape(), [1, 35]);
    /// # Ok::<(), fp8_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the shape breaks those rules, or a copy cannot be allocated.
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = self.view().check_reshape(shape.as_ref())?;
        let (granularity, original) = (self.granularity(), self.original_dtype());
        let ((codes, scales), (_, cols)) = (self.into_parts(), shape.flattened());
        let stays_aligned = codes.is_packed() && cols.is_multiple_of(OPERAND_ALIGNMENT);
        let codes = match cols == codes.cols() || stays_aligned {
            true => codes.reshape(shape)?,
            false => repack(codes.view(), shape)?,
        };
        let scales = scales.reshape(granularity.scales_shape(shape))?;
        Self::from_parts(codes, scales, granularity, original)
    }
}

/// Goes by way of plain bytes, whose rows have no padding.
fn repack(codes: TensorRef, shape: Shape) -> Result<Tensor> {
    let (device, dtype) = (codes.device(), codes.dtype());
    let stream = device.default_stream();
    let mut bytes = new_output(OP, device, DType::U8, codes.shape())?;
    codes.copy_into(&stream, bytes.view_mut().reinterpret(dtype)?)?;
    let mut out = new_output(OP, device, dtype, shape)?;
    (bytes.view().reinterpret(dtype)?.reshape(shape)?).copy_into(&stream, &mut out)?;
    Ok(out)
}
