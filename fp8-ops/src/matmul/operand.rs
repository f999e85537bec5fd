//! The operands of a GEMM.

use std::ops::Range;

use fp8_core::plumbing::ensure;
use fp8_core::{
    BatchRef, DType, Format, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, TensorRef,
};

/// A batch of FP8 matrices with their scales: an operand of a batched or a grouped GEMM.
///
/// A scaled tensor of `[b, rows, K]` converts to a batch of `b`, and a scaled matrix to an operand
/// that every GEMM shares. [`from_parts`](Self::from_parts) serves for other layouts.
#[derive(Clone, Copy, Debug)]
pub struct ScaledBatch<'a>(pub(super) MatmulOperand<'a>);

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
        let (codes, mut scales) = (codes.into(), scales.into());
        let (dtype, scales_dtype) = (codes.first().dtype(), scales.first().dtype());
        ensure!(
            dtype.format().is_some() && codes.first().shape().len() == 2,
            "{OP}: `codes` must be FP8, with two or three axes, but they are {} of {dtype}",
            codes.shape()
        );
        ensure!(
            scales_dtype == DType::F32 && scales.first().is_packed(),
            "{OP}: `scales` must be packed f32, but they are {} of {scales_dtype} with a row \
             stride of {}",
            scales.shape(),
            scales.first().row_stride()
        );
        if codes.count().is_some() && scales.shape() == [1, 1, 1] {
            scales = BatchRef::shared(scales.matrix(0));
        }
        let operand = MatmulOperand::new(codes, Some(scales), granularity);
        let counts = codes.count().zip(scales.count());
        ensure!(
            operand.scales_fit() && counts.is_none_or(|(codes, scales)| codes == scales),
            "{OP}: codes of {} scaled {granularity} need scales of {} for each matrix, but \
             `scales` is {}",
            codes.shape(),
            granularity.scales_shape(codes.first().shape()),
            scales.shape()
        );
        Ok(Self(operand))
    }

    /// `[b, rows, K]`, or `[rows, K]` if the operand is shared.
    pub fn shape(&self) -> Shape {
        self.0.shape()
    }
}

impl<'a> From<ScaledTensorRef<'a>> for ScaledBatch<'a> {
    fn from(tensor: ScaledTensorRef<'a>) -> Self {
        let (scales, granularity) = (tensor.scales(), tensor.granularity());
        let scales = match (&*tensor.shape(), granularity.block_extent()) {
            // A block that spans two matrices stays as it is, for the op to refuse.
            (&[count, rows, _], [Some(block), _]) if count <= 1 || rows.is_multiple_of(block) => {
                let each = scales.reshape([count, rows.div_ceil(block), scales.cols()]);
                each.expect("each matrix has whole rows of scales").into()
            }
            _ => BatchRef::shared(scales),
        };
        let codes = tensor.codes().into();
        Self(MatmulOperand::new(codes, Some(scales), granularity))
    }
}

impl<'a> From<&'a ScaledTensor> for ScaledBatch<'a> {
    fn from(tensor: &'a ScaledTensor) -> Self {
        tensor.view().into()
    }
}

/// One side of any GEMM.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct MatmulOperand<'a> {
    /// The values or the codes. Those of a sparse operand are one row of bytes.
    pub(crate) storage: BatchRef<'a>,
    /// Absent if the values are not quantized.
    pub(crate) scales: Option<BatchRef<'a>>,
    pub(crate) granularity: Granularity,
    pub(crate) sparse: Option<&'a SparseLayout>,
}

/// What the bytes of a packed 2:4 matrix stand for.
#[derive(Debug)]
#[doc(hidden)]
pub struct SparseLayout {
    pub shape: Shape,
    pub format: Format,
    /// Given the bytes, writes the values of a row over a range of K.
    pub decode: fn(&Self, &[u8], usize, Range<usize>, &mut [f32]),
}

impl<'a> MatmulOperand<'a> {
    #[inline]
    fn new(storage: BatchRef<'a>, scales: Option<BatchRef<'a>>, granularity: Granularity) -> Self {
        Self {
            storage,
            scales,
            granularity,
            sparse: None,
        }
    }

    pub(super) fn unquantized(values: TensorRef<'a>) -> Self {
        Self::new(BatchRef::shared(values), None, Granularity::PerTensor)
    }

    /// # Safety
    ///
    /// `packed` has the size of `layout`'s matrix, and `scales` are those of that matrix.
    pub unsafe fn sparse(
        packed: TensorRef<'a>,
        layout: &'a SparseLayout,
        scales: TensorRef<'a>,
        granularity: Granularity,
    ) -> Self {
        let (storage, scales) = (BatchRef::shared(packed), BatchRef::shared(scales));
        Self {
            sparse: Some(layout),
            ..Self::new(storage, Some(scales), granularity)
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        let count = (self.storage.count()).or_else(|| self.scales.as_ref()?.count());
        match (self.sparse, count) {
            (Some(sparse), _) => sparse.shape,
            (None, Some(count)) => Shape::stack(count, self.rows(), self.cols()),
            (None, None) => self.storage.shape(),
        }
    }

    /// The rows of one matrix.
    #[inline]
    pub(crate) fn rows(&self) -> usize {
        (self.sparse).map_or(self.storage.first().rows(), |sparse| sparse.shape[0])
    }

    #[inline]
    pub(crate) fn cols(&self) -> usize {
        (self.sparse).map_or(self.storage.first().cols(), |sparse| sparse.shape[1])
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        (self.sparse).map_or(self.storage.first().dtype(), |sparse| sparse.format.into())
    }

    /// Whether each matrix of a batch has the scales that its granularity calls for.
    pub(super) fn scales_fit(&self) -> bool {
        let expected = self.granularity.scales_shape(self.storage.first().shape());
        (self.scales.as_ref().map(BatchRef::first))
            .is_none_or(|scales| expected == [scales.rows(), scales.cols()])
    }
}

impl<'a> From<ScaledTensorRef<'a>> for MatmulOperand<'a> {
    /// One matrix, into whose rows the leading axes flatten.
    #[inline]
    fn from(tensor: ScaledTensorRef<'a>) -> Self {
        Self::new(
            BatchRef::shared(tensor.codes()),
            Some(BatchRef::shared(tensor.scales())),
            tensor.granularity(),
        )
    }
}
