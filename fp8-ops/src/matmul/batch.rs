//! The matrices of one argument of a GEMM.

use fp8_core::{BatchRef, TensorRef};

/// `count` matrices that lie `stride` elements apart, or one that every product shares.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch<'a> {
    /// Its leading axes flatten into rows. In a batch of none, it has no memory behind it.
    pub first: TensorRef<'a>,
    pub count: Option<usize>,
    /// 0 unless there is a second matrix, and it has elements.
    pub stride: usize,
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn shared(first: TensorRef<'a>) -> Self {
        Self {
            first,
            count: None,
            stride: 0,
        }
    }

    /// The matrix of product `index`, for the CPU to read.
    pub fn matrix(&self, index: usize) -> TensorRef<'a> {
        assert!(self.count.is_none_or(|count| index < count));
        self.view(
            index * self.stride,
            &self.first.shape(),
            self.first.row_stride(),
        )
    }

    /// The batch as one tensor, if each matrix begins one row after the last of the one before.
    pub fn stacked(&self) -> Option<TensorRef<'a>> {
        let (rows, row_stride) = (self.first.rows(), self.first.row_stride());
        let Some(count) = self.count else {
            return Some(self.first);
        };
        (count <= 1 || self.stride == rows * row_stride)
            .then(|| self.view(0, &[count, rows, self.first.cols()], row_stride))
    }

    /// A view that covers every matrix, for the check of overlaps. It may cover other memory too,
    /// so it must not be read.
    #[inline]
    pub fn hull(&self) -> TensorRef<'a> {
        let (rows, cols, row_stride) = (
            self.first.rows(),
            self.first.cols(),
            self.first.row_stride(),
        );
        let last = match self.count {
            Some(0) => return self.view(0, &[0], 0),
            Some(count) if self.stride > 0 => (count - 1) * self.stride,
            _ => return self.first,
        };
        if self.stride.is_multiple_of(row_stride) {
            self.view(0, &[last / row_stride + rows, cols], row_stride)
        } else if last + cols <= row_stride {
            self.view(0, &[rows, last + cols], row_stride)
        } else {
            let span = last + (rows - 1) * row_stride + cols;
            self.view(0, &[span], span)
        }
    }

    /// A view from `offset` elements into the batch. A launch cannot retain it: retain `first`.
    #[inline]
    fn view(&self, offset: usize, shape: &[usize], row_stride: usize) -> TensorRef<'a> {
        let (device, dtype) = (self.first.device(), self.first.dtype());
        let data = self.first.as_ptr().wrapping_byte_add(offset * dtype.size());
        // SAFETY: each caller stays within the batch, or says that the view must not be read.
        let view = unsafe { TensorRef::from_raw_parts(device, data, dtype, shape, row_stride) };
        view.expect("the size of the whole batch has been checked")
    }
}

impl<'a> From<BatchRef<'a>> for Batch<'a> {
    #[inline]
    fn from(batch: BatchRef<'a>) -> Self {
        let (first, count, stride) = batch.into_raw_parts();
        let stride = stride * usize::from(count > Some(1) && !first.is_empty());
        Self {
            first,
            count,
            stride,
        }
    }
}
