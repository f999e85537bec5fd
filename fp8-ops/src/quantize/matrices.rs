//! How an op's tensors become the matrices that kernels take.

use fp8_core::{BatchMut, BatchRef, Granularity, Result, ScaledTensorRef, TensorMut, TensorRef};

/// Usually the leading axes flatten into the rows of one matrix. Scaling along the first axis makes
/// that axis the rows instead, and a launch is needed for each matrix that results.
///
/// A packed 3×5×7 is then one matrix of 3×35. With gaps between its rows, it is five of 3×7.
#[derive(Clone, Copy)]
pub(super) enum Matrices {
    Flattened,
    FirstAxis(usize),
}

impl Matrices {
    /// `tensors` have one shape.
    pub fn of(granularity: Granularity, tensors: &[TensorRef]) -> Self {
        if granularity != Granularity::FirstAxis || tensors[0].shape().len() == 2 {
            return Self::Flattened;
        }
        let with_gaps = tensors.iter().find(|tensor| !tensor.is_packed());
        Self::FirstAxis(with_gaps.map_or(1, |tensor| tensor.rows() / tensor.shape()[0]))
    }

    /// One matrix of `tensor`. It serves for scales too: 1×5×7 becomes 1×35, or 1×7.
    pub fn get(self, tensor: TensorRef<'_>, index: usize) -> Result<TensorRef<'_>> {
        let Some(shape) = self.interleaved_shape(&tensor) else {
            return Ok(tensor);
        };
        Ok(BatchRef::interleaved(tensor.reshape(shape)?)?.matrix(index))
    }

    pub fn get_scaled(self, x: ScaledTensorRef<'_>, index: usize) -> Result<ScaledTensorRef<'_>> {
        let (codes, scales) = (self.get(x.codes(), index)?, self.get(x.scales(), index)?);
        ScaledTensorRef::from_parts(codes, scales, x.granularity(), x.original_dtype())
    }

    /// Every matrix of `tensor`, in order.
    pub fn split(self, tensor: TensorMut<'_>) -> Result<impl Iterator<Item = TensorMut<'_>>> {
        let batch = match self.interleaved_shape(&tensor.view()) {
            Some(shape) => BatchMut::interleaved(tensor.reshape(shape)?)?,
            None => tensor.slice_rows(..)?.into(),
        };
        Ok(batch.into_matrices())
    }

    /// `[rows, matrices, cols]`, unless the tensor is flattened.
    fn interleaved_shape(self, tensor: &TensorRef) -> Option<[usize; 3]> {
        let Self::FirstAxis(count) = self else {
            return None;
        };
        let shape = tensor.shape();
        let (&rows, rest) = shape.split_first().unwrap_or((&1, &[]));
        Some([rows, count, rest.iter().product::<usize>() / count])
    }
}
