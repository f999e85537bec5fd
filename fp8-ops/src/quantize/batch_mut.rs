//! The output of a quantization whose scales start afresh in each matrix.

use fp8_core::{
    DType, Granularity, Result, ScaledTensor, ScaledTensorMut, ScaledTensorRef, TensorMut,
};

use crate::ScaledBatch;

/// Writable codes and scales, in the layout of a [`ScaledBatch`].
///
/// A scaled tensor converts into it.
#[derive(Debug)]
pub struct ScaledBatchMut<'a> {
    pub(super) codes: TensorMut<'a>,
    pub(super) scales: TensorMut<'a>,
    pub(super) granularity: Granularity,
}

impl<'a> ScaledBatchMut<'a> {
    /// Joins codes and scales. `granularity` applies to each matrix by itself.
    ///
    /// # Errors
    ///
    /// As for [`ScaledBatch::from_parts`].
    pub fn from_parts(
        codes: impl Into<TensorMut<'a>>,
        scales: impl Into<TensorMut<'a>>,
        granularity: Granularity,
    ) -> Result<Self> {
        let (codes, scales) = (codes.into(), scales.into());
        ScaledBatch::from_parts(codes.view(), scales.view(), granularity)?;
        Ok(Self {
            codes,
            scales,
            granularity,
        })
    }

    /// Borrows the codes and the scales as an operand.
    pub fn view(&self) -> ScaledBatch<'_> {
        let (codes, scales) = (self.codes.view(), self.scales.view());
        ScaledBatch::from_parts(codes, scales, self.granularity).unwrap_or_else(|_| {
            let tensor = ScaledTensorRef::from_parts(codes, scales, self.granularity, DType::F32);
            tensor
                .expect("the parts are of a batch or of a scaled tensor")
                .into()
        })
    }
}

impl<'a> From<ScaledTensorMut<'a>> for ScaledBatchMut<'a> {
    fn from(tensor: ScaledTensorMut<'a>) -> Self {
        let granularity = tensor.granularity();
        let (codes, scales) = tensor.into_parts();
        Self {
            codes,
            scales,
            granularity,
        }
    }
}

impl<'a> From<&'a mut ScaledTensor> for ScaledBatchMut<'a> {
    fn from(tensor: &'a mut ScaledTensor) -> Self {
        tensor.view_mut().into()
    }
}
