//! What a layer needs of an FP8 weight, however its codes are stored.

use fp8_core::{
    Format, Granularity, Result, ScaledTensor, ScaledTensorRef, Shape, Stream, TensorMut,
    TensorRef, Workspace,
};

use crate::{MatmulOptions, scaled_mm_into};

/// The weight of a [`FrozenLinear`](super::FrozenLinear). Only this library's types implement it.
pub trait FrozenWeight {
    #[doc(hidden)]
    fn facts(&self) -> WeightFacts<'_>;

    #[doc(hidden)]
    fn multiply_into(
        &self,
        stream: &Stream,
        a: ScaledTensorRef,
        options: &MatmulOptions,
        out: TensorMut,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let b = self
            .facts()
            .dense
            .expect("a sparse weight has its own GEMM");
        scaled_mm_into(stream, a, b, options, out, workspace)
    }
}

#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct WeightFacts<'a> {
    pub shape: Shape,
    pub format: Format,
    pub granularity: Granularity,
    pub scales: TensorRef<'a>,
    /// Absent if the weight is sparse.
    pub dense: Option<ScaledTensorRef<'a>>,
}

impl<'a> From<ScaledTensorRef<'a>> for WeightFacts<'a> {
    fn from(weight: ScaledTensorRef<'a>) -> Self {
        Self {
            shape: weight.shape(),
            format: weight.format(),
            granularity: weight.granularity(),
            scales: weight.scales(),
            dense: Some(weight),
        }
    }
}

impl FrozenWeight for ScaledTensor {
    fn facts(&self) -> WeightFacts<'_> {
        self.view().into()
    }
}

impl FrozenWeight for ScaledTensorRef<'_> {
    fn facts(&self) -> WeightFacts<'_> {
        (*self).into()
    }
}
