//! Views of many matrices of one shape, which lie a fixed distance apart.

use crate::error::{ensure, error};
use crate::tensor::Layout;
use crate::{Result, Shape, Tensor, TensorMut, TensorRef};

/// A read-only view of a batch of matrices.
///
/// A tensor of `[b, rows, cols]` converts to a batch of `b`. A matrix converts to one that is
/// shared by every member of the batch that it is used with.
#[derive(Clone, Copy, Debug)]
pub struct BatchRef<'a> {
    /// In a batch of none, it has no memory behind it.
    first: TensorRef<'a>,
    count: Option<usize>,
    stride: usize,
}

impl<'a> BatchRef<'a> {
    /// Views a tensor of `[rows, b, cols]` as `b` matrices, such as one for each attention head.
    ///
    /// # Errors
    ///
    /// If the tensor does not have three axes.
    pub fn interleaved(tensor: impl Into<TensorRef<'a>>) -> Result<Self> {
        let tensor = tensor.into();
        let [rows, count, cols] = *tensor.shape() else {
            return Err(error!(
                InvalidArgument, "interleaved", "tensor" => "must have three axes, but it is {}",
                tensor.shape()
            ));
        };
        let stride = tensor.row_stride();
        Ok(Self {
            first: matrix_at(tensor, [rows, cols], stride * count.max(1)),
            count: Some(count),
            stride,
        })
    }

    /// Views `count` matrices like `first`, each `stride` elements after the one before it.
    ///
    /// # Errors
    ///
    /// If `first` is not a matrix, or the batch's size overflows.
    ///
    /// # Safety
    ///
    /// What [`TensorRef::from_raw_parts`] asks holds for each of the matrices.
    pub unsafe fn from_raw_parts(
        first: TensorRef<'a>,
        count: usize,
        stride: usize,
    ) -> Result<Self> {
        const OP: &str = "from_raw_parts";
        let shape = first.shape();
        ensure!(shape.len() == 2, OP, "first" => "must be a matrix, but it is {shape}");
        let bytes = (stride.checked_mul(count.max(1)))
            .and_then(|elements| elements.checked_mul(first.dtype().size()))
            .and_then(|bytes| bytes.checked_add(first.layout.span()))
            .filter(|&bytes| isize::try_from(bytes.max(count)).is_ok());
        ensure!(
            bytes.is_some_and(|bytes| first.data.addr().checked_add(bytes).is_some()),
            OP => "the size of {count} matrices of {shape}, at a stride of {stride}, overflows"
        );
        Ok(Self {
            first,
            count: Some(count),
            stride,
        })
    }

    /// `[b, rows, cols]`, or the shape of the shared matrix.
    pub fn shape(&self) -> Shape {
        match self.count {
            Some(count) => Shape::of([count, self.first.rows(), self.first.cols()]),
            None => self.first.shape(),
        }
    }

    /// The first matrix, the count, and the stride: the inverse of `from_raw_parts`. There is no
    /// count if one matrix is shared. In a batch of none, the first matrix must not be read.
    #[doc(hidden)]
    #[inline]
    pub fn into_raw_parts(self) -> (TensorRef<'a>, Option<usize>, usize) {
        (self.first, self.count, self.stride)
    }

    /// Panics if `index` is out of bounds.
    #[doc(hidden)]
    #[inline]
    pub fn matrix(&self, index: usize) -> TensorRef<'a> {
        assert!(self.count.is_none_or(|count| index < count));
        let offset = index * self.stride * self.first.dtype().size();
        TensorRef {
            data: self.first.data.wrapping_add(offset),
            ..self.first
        }
    }
}

/// A matrix that starts where `tensor` does.
fn matrix_at(tensor: TensorRef, [rows, cols]: [usize; 2], stride: usize) -> TensorRef {
    let layout = Layout {
        shape: Shape::of([rows, cols]),
        rows,
        cols,
        stride,
        ..tensor.layout
    };
    TensorRef { layout, ..tensor }
}

impl<'a> From<TensorRef<'a>> for BatchRef<'a> {
    #[inline]
    fn from(tensor: TensorRef<'a>) -> Self {
        let [count, rows, cols] = *tensor.shape() else {
            return Self {
                first: tensor,
                count: None,
                stride: 0,
            };
        };
        Self {
            first: matrix_at(tensor, [rows, cols], tensor.row_stride()),
            count: Some(count),
            stride: rows * tensor.row_stride(),
        }
    }
}

impl<'a> From<&'a Tensor> for BatchRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view().into()
    }
}

/// A writable view of a batch of matrices, no two of which overlap.
///
/// A tensor of `[b, rows, cols]` converts to a batch of `b`.
#[derive(Debug)]
pub struct BatchMut<'a>(BatchRef<'a>);

impl<'a> BatchMut<'a> {
    /// Views a tensor of `[rows, b, cols]` as `b` matrices.
    ///
    /// # Errors
    ///
    /// If the tensor does not have three axes.
    pub fn interleaved(tensor: impl Into<TensorMut<'a>>) -> Result<Self> {
        BatchRef::interleaved(tensor.into().0).map(Self)
    }

    /// Views `count` matrices like `first`, each `stride` elements after the one before it.
    ///
    /// # Errors
    ///
    /// As for [`BatchRef::from_raw_parts`]. Also unless each matrix begins after the end of the one
    /// before it, or all lie side by side within the row stride.
    ///
    /// # Safety
    ///
    /// What [`TensorMut::from_raw_parts`] asks holds for each of the matrices.
    pub unsafe fn from_raw_parts(
        first: TensorMut<'a>,
        count: usize,
        stride: usize,
    ) -> Result<Self> {
        let first = first.0;
        // SAFETY: the caller promises more than this needs.
        let batch = unsafe { BatchRef::from_raw_parts(first, count, stride) }?;
        let (cols, row_stride) = (first.cols(), first.row_stride());
        let in_sequence = stride * first.dtype().size() >= first.layout.span();
        ensure!(
            count <= 1
                || in_sequence
                || (stride >= cols && (count - 1) * stride + cols <= row_stride),
            "from_raw_parts" => "the matrices must not overlap, but {count} of {}, with a row \
             stride of {row_stride}, lie {stride} elements apart",
            first.shape()
        );
        Ok(Self(batch))
    }

    /// Borrows the view for reading.
    #[inline]
    pub fn view(&self) -> BatchRef<'_> {
        self.0
    }

    /// Borrows the view for a shorter time, so that it can be used again afterwards.
    #[inline]
    pub fn view_mut(&mut self) -> BatchMut<'_> {
        BatchMut(self.0)
    }

    /// Every matrix at once, to share out among threads.
    #[doc(hidden)]
    pub fn into_matrices(self) -> impl Iterator<Item = TensorMut<'a>> {
        (0..self.0.count.unwrap_or(1)).map(move |index| TensorMut(self.0.matrix(index)))
    }
}

impl<'a> From<TensorMut<'a>> for BatchMut<'a> {
    #[inline]
    fn from(tensor: TensorMut<'a>) -> Self {
        Self(tensor.0.into())
    }
}

impl<'a> From<&'a mut Tensor> for BatchMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut().into()
    }
}
