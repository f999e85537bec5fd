//! The operands of a GEMM.

use fp8_core::plumbing::ensure;
use fp8_core::{
    BatchRef, DType, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, TensorRef,
};

use super::batch::Batch;
use super::packed::WeightParts;

/// A batch of FP8 matrices with their scales: an operand of a batched or a grouped GEMM.
///
/// A scaled tensor of `[b, rows, K]` converts to a batch of `b`, and a scaled matrix to an operand
/// that every GEMM shares. [`from_parts`](Self::from_parts) serves for other layouts.
#[derive(Clone, Copy, Debug)]
pub struct ScaledBatch<'a>(pub(super) Operand<'a>);

impl<'a> ScaledBatch<'a> {
    /// Joins codes and scales. Here `granularity` applies to each matrix by itself.
    ///
    /// | granularity | scales of `[b, rows, K]` |
    /// |---|---|
    /// | `PerTensor` | `[b, 1, 1]` |
    /// | `PerRow` | `[b, rows, 1]` |
    /// | `Group1x128` | `[b, rows, ⌈K/128⌉]` |
    /// | `Block128x128` | `[b, ⌈rows/128⌉, ⌈K/128⌉]` |
    ///
    /// Either part may lack the first axis, and is then shared.
    ///
    /// ```
    /// # use fp8_ops::*;
    /// # let device = Device::cpu();
    /// // Each of 8 experts has two rows of blocks, of which the second is ragged.
    /// let codes = Tensor::zeros(&device, DType::E4M3, [8, 192, 512])?;
    /// let scales = Tensor::zeros(&device, DType::F32, [8, 2, 4])?;
    /// let experts = ScaledBatch::from_parts(&codes, &scales, Granularity::Block128x128)?;
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the codes are not FP8 matrices, the scales of each are not packed f32 of such a shape, or
    /// the parts differ in their counts of matrices.
    pub fn from_parts(
        codes: impl Into<BatchRef<'a>>,
        scales: impl Into<BatchRef<'a>>,
        granularity: Granularity,
    ) -> Result<Self> {
        const OP: &str = "ScaledBatch::from_parts";
        let (codes, scales): (BatchRef, BatchRef) = (codes.into(), scales.into());
        let (mut shape, scales_shape) = (codes.shape(), scales.shape());
        let (storage, mut scales) = (Batch::from(codes), Batch::from(scales));
        let (dtype, each) = (storage.first.dtype(), storage.first.shape());
        ensure!(
            dtype.format().is_some() && each.len() == 2,
            OP, "codes" => "must be FP8, with two or three axes, but they are {shape} of {dtype}"
        );
        ensure!(
            scales.first.dtype() == DType::F32 && scales.first.is_packed(),
            OP, "scales" => "must be packed f32, but they are {scales_shape} of {} with a row \
             stride of {}",
            scales.first.dtype(),
            scales.first.row_stride()
        );
        match (storage.count, scales.count) {
            (Some(_), _) if scales_shape == [1, 1, 1] => scales.count = None,
            (None, Some(count)) => shape = Shape::new(OP, &[count, each[0], each[1]])?,
            _ => {}
        }
        let operand = Operand {
            storage,
            scales: Some(scales),
            granularity,
            shape,
            dtype,
        };
        ensure!(
            operand.scales_fit() && scales.count.is_none_or(|count| count == shape[0]),
            OP, "scales" => "must be {} for each matrix, as the codes are {} and scaled \
             {granularity}, but they are {scales_shape}",
            granularity.scales_shape(each),
            codes.shape()
        );
        Ok(Self(operand))
    }

    /// `[b, rows, K]`, or `[rows, K]` if the operand is shared.
    pub fn shape(&self) -> Shape {
        self.0.shape
    }
}

impl<'a> From<ScaledTensorRef<'a>> for ScaledBatch<'a> {
    fn from(tensor: ScaledTensorRef<'a>) -> Self {
        let (scales, granularity) = (tensor.scales(), tensor.granularity());
        let scales = match (&*tensor.shape(), granularity.block_extent()) {
            ([_, _, _], [Some(1), _]) => BatchRef::from(scales).into(),
            // A block that spans two matrices stays as it is, for the op to refuse.
            (&[count, rows, _], [Some(block), _]) if count <= 1 || rows.is_multiple_of(block) => {
                let each = scales.reshape([count, rows.div_ceil(block), scales.cols()]);
                BatchRef::from(each.expect("each matrix has whole rows of scales")).into()
            }
            _ => Batch::shared(scales),
        };
        Self(Operand {
            storage: BatchRef::from(tensor.codes()).into(),
            scales: Some(scales),
            granularity,
            shape: tensor.shape(),
            dtype: tensor.format().into(),
        })
    }
}

impl<'a> From<&'a ScaledTensor> for ScaledBatch<'a> {
    fn from(tensor: &'a ScaledTensor) -> Self {
        tensor.view().into()
    }
}

/// One side of any GEMM.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand<'a> {
    /// The values, the codes, or the bytes of a packed weight.
    pub storage: Batch<'a>,
    /// Absent if the values are not quantized.
    pub scales: Option<Batch<'a>>,
    pub granularity: Granularity,
    /// Those of the values that `storage` stands for, with the axis of a batch.
    pub shape: Shape,
    pub dtype: DType,
}

impl Operand<'_> {
    /// Whether each matrix of a batch has the scales that its granularity calls for.
    pub(super) fn scales_fit(&self) -> bool {
        let expected = self.granularity.scales_shape(self.storage.first.shape());
        (self.scales.as_ref())
            .is_none_or(|scales| expected == [scales.first.rows(), scales.first.cols()])
    }
}

impl<'a> From<TensorRef<'a>> for Operand<'a> {
    #[inline]
    fn from(values: TensorRef<'a>) -> Self {
        Self {
            storage: Batch::shared(values),
            scales: None,
            granularity: Granularity::PerTensor,
            shape: values.shape(),
            dtype: values.dtype(),
        }
    }
}

impl<'a> From<ScaledTensorRef<'a>> for Operand<'a> {
    #[inline]
    fn from(tensor: ScaledTensorRef<'a>) -> Self {
        Self {
            storage: Batch::shared(tensor.codes()),
            scales: Some(Batch::shared(tensor.scales())),
            granularity: tensor.granularity(),
            shape: tensor.shape(),
            dtype: tensor.codes().dtype(),
        }
    }
}

impl<'a> From<WeightParts<'a>> for Operand<'a> {
    #[inline]
    fn from(weight: WeightParts<'a>) -> Self {
        Self {
            storage: Batch::shared(weight.storage),
            scales: Some(Batch::shared(weight.scales)),
            granularity: weight.granularity,
            shape: weight.shape,
            dtype: weight.format.into(),
        }
    }
}
