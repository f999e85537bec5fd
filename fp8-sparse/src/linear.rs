//! The frozen layer with a 2:4 sparse weight.

use fp8_ops::linear::FrozenLinear;

use crate::SparseWeight;

/// A linear layer for inference with a 2:4 sparse weight. Its activations are quantized, per tensor
/// or per row.
///
/// ```
/// use fp8_ops::linear::Activations;
/// use fp8_ops::{DType, Device, Format, Granularity, Tensor};
/// use fp8_sparse::{SparseLinear, sparsify};
///
/// let device = Device::cpu(); // or Device::cuda(0)?
/// let weight = sparsify(&Tensor::zeros(&device, DType::BF16, [32, 64])?, Format::E4M3)?;
/// let layer = SparseLinear::new(weight, None, Activations::Dynamic(Granularity::PerRow))?;
/// let y = layer.forward(&Tensor::zeros(&device, DType::BF16, [8, 64])?)?;
/// assert_eq!(y.shape(), [8, 32]);
/// # Ok::<(), fp8_ops::Error>(())
/// ```
pub type SparseLinear = FrozenLinear<SparseWeight>;
