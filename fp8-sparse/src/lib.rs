//! 2:4 pruning, compression and sparse FP8 GEMMs, on NVIDIA GPUs and on the CPU.
//!
//! A *group* is four adjacent values of a row, from a multiple of four. A matrix is 2:4 sparse if
//! no group has more than two non-zeros. −0 is zero, and NaN is not.
//!
//! | to | use |
//! |---|---|
//! | prune, quantize and pack a weight | [`sparsify`] |
//! | prune it, or check its pattern | [`prune`], [`prune_by_scores`], [`find_violation`] |
//! | pack codes that are sparse already, or unpack them | [`compress()`], [`decompress`] |
//! | run a layer | [`SparseLinear`], which `fp8-checkpoint` also loads from a model's files |
//! | multiply | [`sparse_mm`] |
//! | keep a packed weight in your own memory | [`packed_size`], [`SparseWeightRef`] |
//! | store it | [`to_portable`], [`from_portable`] |
//!
//! ```
//! use fp8_ops::{DType, Device, Format, Granularity, MatmulOptions, Tensor, quantize};
//! use fp8_sparse::{sparse_mm, sparsify};
//!
//! let device = Device::cpu(); // or Device::cuda(0)?
//! let w = Tensor::from_slice(&device, &[1.0f32, 448.0, -2.0, 64.0].repeat(8), [1, 32])?;
//! let x = Tensor::from_slice(&device, &[448.0f32; 32], [1, 32])?;
//!
//! let weight = sparsify(&w, Format::E4M3)?; // keeps 448 and 64
//! let xq = quantize(&x, Format::E4M3, Granularity::PerRow)?;
//! let y = sparse_mm(&xq, &weight, &MatmulOptions::new(DType::F32))?;
//! assert_eq!(y.to_vec::<f32>()?, [8.0 * 448.0 * (448.0 + 64.0)]);
//! # Ok::<(), fp8_ops::Error>(())
//! ```
//!
//! Pruning a dense model without retraining it costs accuracy. The `cuda` feature adds the GPU.

mod checks;
mod compress;
mod group;
mod layout;
mod linear;
mod matmul;
mod pattern;
mod portable;
mod weight;

pub use compress::{
    compress, compress_into, decompress, decompress_into, packed_size, prune_and_compress_into,
    sparsify,
};
#[doc(hidden)]
pub use layout::PANEL_ROWS;
pub use linear::SparseLinear;
pub use matmul::{sparse_mm, sparse_mm_into, sparse_mm_problem, sparse_mm_shape};
pub use pattern::{find_violation, prune, prune_by_scores, prune_into};
pub use portable::{from_portable, to_portable};
pub use weight::{SparseWeight, SparseWeightRef};
