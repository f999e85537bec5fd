//! How an op's tensors become the matrices that kernels take.

use fp8_core::plumbing::first_axis_lanes;
use fp8_core::{Granularity, Result, ScaledTensorRef, TensorMut, TensorRef};

/// Usually the leading axes flatten into rows. Scaling along the first axis makes that axis the
/// rows instead, which takes several matrices, or lanes, if there are gaps between rows.
#[derive(Clone, Copy)]
pub(super) enum Lanes {
    Flattened,
    FirstAxis(usize),
}

impl Lanes {
    /// `tensors` have one shape.
    pub fn of(granularity: Granularity, tensors: &[TensorRef]) -> Self {
        if granularity == Granularity::FirstAxis && tensors[0].shape().len() != 2 {
            Self::FirstAxis(first_axis_lanes(tensors))
        } else {
            Self::Flattened
        }
    }

    pub fn count(self) -> usize {
        match self {
            Self::Flattened => 1,
            Self::FirstAxis(count) => count,
        }
    }

    pub fn get(self, tensor: TensorRef<'_>, lane: usize) -> TensorRef<'_> {
        match self {
            Self::Flattened => tensor,
            Self::FirstAxis(count) => tensor.first_axis_lane(lane, count),
        }
    }

    pub fn get_scaled(
        self,
        tensor: ScaledTensorRef<'_>,
        lane: usize,
    ) -> Result<ScaledTensorRef<'_>> {
        let (codes, scales) = (
            self.get(tensor.codes(), lane),
            self.get(tensor.scales(), lane),
        );
        ScaledTensorRef::from_parts(codes, scales, tensor.granularity(), tensor.original_dtype())
    }

    pub fn get_mut<'a>(self, tensor: &'a mut TensorMut, lane: usize) -> TensorMut<'a> {
        match self {
            Self::Flattened => tensor.view_mut(),
            Self::FirstAxis(count) => tensor.first_axis_lane(lane, count),
        }
    }
}
