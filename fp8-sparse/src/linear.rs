//! The frozen layer with a 2:4 sparse weight.

use fp8_ops::linear::{FrozenLinear, FrozenWeight, WeightFacts};
use fp8_ops::{MatmulOptions, Result, ScaledTensorRef, Stream, TensorMut, Workspace};

use crate::{SparseWeight, sparse_mm_into};

/// A linear layer for inference with a 2:4 sparse weight. Its activations are quantized, per tensor
/// or per row.
///
/// ```
/// use fp8_ops::linear::Activations;
/// use fp8_ops::{DType, Device, Format, Granularity, Tensor};
/// use fp8_sparse::{SparseLinear, sparsify};
///
/// let device = Device::cuda(0).unwrap_or_else(|_| Device::cpu());
/// let weight = sparsify(&Tensor::zeros(&device, DType::BF16, [32, 64])?, Format::E4M3)?;
/// let layer = SparseLinear::new(weight, None, Activations::Dynamic(Granularity::PerRow))?;
/// let y = layer.forward(&Tensor::zeros(&device, DType::BF16, [8, 64])?)?;
/// assert_eq!(y.shape(), [8, 32]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
pub type SparseLinear = FrozenLinear<SparseWeight>;

impl FrozenWeight for SparseWeight {
    fn facts(&self) -> WeightFacts<'_> {
        WeightFacts {
            shape: self.shape(),
            format: self.format(),
            granularity: self.granularity(),
            scales: self.scales(),
            dense: None,
        }
    }

    fn multiply_into(
        &self,
        stream: &Stream,
        a: ScaledTensorRef,
        options: &MatmulOptions,
        out: TensorMut,
        workspace: &mut Workspace,
    ) -> Result<()> {
        sparse_mm_into(stream, a, self, options, out, workspace)
    }
}
