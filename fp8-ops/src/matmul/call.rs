//! One GEMM of any kind, as the back ends and the autotuner see it.

use fp8_core::{Shape, TensorRef};

use super::{Batch, Groups, MatmulProblem, Operand, PackedWeight};

/// A problem that has passed its check, and all that its GEMM reads.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub problem: MatmulProblem,
    /// The shape of the output.
    pub shape: Shape,
    pub a: &'a Operand<'a>,
    pub b: &'a Operand<'a>,
    /// Present if the problem is sparse.
    pub packed: Option<&'a dyn PackedWeight>,
    /// Present if the problem is grouped.
    pub groups: Option<&'a Groups<'a>>,
    pub bias: Option<&'a TensorRef<'a>>,
    pub multiplier: Option<&'a TensorRef<'a>>,
}

/// Where a GEMM writes. These views are of memory that is borrowed exclusively.
#[derive(Clone, Copy)]
pub(crate) struct Outputs<'a> {
    pub out: Batch<'a>,
    pub amax: Option<TensorRef<'a>>,
    pub workspace: Option<TensorRef<'a>>,
}

impl Call<'_> {
    /// M, N and K of one product. Unlike the problem's, M is all the rows that groups may use.
    #[inline]
    pub fn sizes(&self) -> [usize; 3] {
        let [_, n, k] = self.problem.sizes;
        [self.a.storage.first.rows(), n, k]
    }

    /// The elements from the bias of one product to that of the next.
    #[inline]
    pub fn bias_stride(&self) -> usize {
        let one_each = self.bias.filter(|bias| bias.rows() > 1 && !bias.is_empty());
        one_each.map_or(0, TensorRef::row_stride)
    }
}
