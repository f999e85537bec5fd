//! One GEMM of any kind, as the back ends and the autotuner see it.

use fp8_core::{Shape, TensorRef};

use super::{Batch, Groups, MatmulProblem, Operand, PackedWeight};
use crate::{Activation, ScaleRule};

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
    /// Present if the problem is gated.
    pub activation: Option<Activation>,
    pub bias: Option<&'a TensorRef<'a>>,
    pub multiplier: Option<&'a TensorRef<'a>>,
}

/// Where a GEMM writes. These views are of memory that is borrowed exclusively.
#[derive(Clone, Copy)]
pub(crate) struct Outputs<'a> {
    pub out: Batch<'a>,
    /// For the FP8 output of a gated GEMM.
    pub scales: Option<(Batch<'a>, ScaleRule)>,
    pub amax: Option<TensorRef<'a>>,
    pub workspace: Option<TensorRef<'a>>,
}

impl Call<'_> {
    /// M, N and K of one product's operands. Unlike the problem's, M and K are all that groups may
    /// use, and N counts both projections of a gated GEMM.
    #[inline]
    pub fn sizes(&self) -> [usize; 3] {
        let a = &self.a.storage.first;
        [a.rows(), self.problem.b_rows(), a.cols()]
    }

    /// The elements from the bias of one product to that of the next.
    #[inline]
    pub fn bias_stride(&self) -> usize {
        let one_each = self.bias.filter(|bias| bias.rows() > 1 && !bias.is_empty());
        one_each.map_or(0, TensorRef::row_stride)
    }
}
