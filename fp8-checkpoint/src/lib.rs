//! Opens FP8 models as they are published, hands out their layers ready to run, and writes models
//! that transformers loads.
//!
//! | to | use |
//! |---|---|
//! | open a model in the compressed-tensors, `fp8`, ModelOpt or `fbgemm_fp8` layout | [`Checkpoint`] |
//! | take a rank's share of a layer | [`Layer`] |
//! | load layers that run, dense or 2:4 sparse | [`fuse_linear`], [`fuse_sparse`] |
//! | load a layer of experts that runs | [`load_experts`] |
//! | load codes and scales for a GEMM or a grouped GEMM | [`fuse`], [`fuse_experts`] |
//! | load an embedding, a norm or a head that is not quantized | [`Checkpoint::tensor`] |
//! | write a model | [`Writer`] |
//!
//! Files are memory-mapped, and only MXFP8 is ever requantized. The `cli` feature, which is on by
//! default, builds the `fp8` command. The `cuda` feature lets layers load onto a GPU.
//!
//! ```no_run
//! use fp8_checkpoint::{Checkpoint, fuse_linear};
//! use fp8_ops::Device;
//!
//! let model = Checkpoint::open("my-model-fp8")?;
//! let (rank, ranks) = (0, 2);
//! let part = |name| {
//!     let layer = model.layer(&format!("model.layers.0.self_attn.{name}"))?;
//!     layer.shard_rows(rank, ranks)
//! };
//! let qkv = fuse_linear(&[part("q_proj")?, part("k_proj")?, part("v_proj")?], &Device::cpu())?;
//! println!("{} with {:?}", qkv.weight().shape(), qkv.activations());
//! # Ok::<(), fp8_checkpoint::Error>(())
//! ```
mod architecture;
mod bitmask;
mod checkpoint;
#[cfg(feature = "cli")]
pub mod cli;
mod config;
mod declare;
mod error;
mod experts;
mod files;
mod json;
mod layer;
mod linear;
mod load;
mod locate;
mod names;
mod output;
#[doc(hidden)]
pub mod plumbing;
mod quantized;
mod raw;
mod staging;
mod writer;

pub use checkpoint::Checkpoint;
pub use config::Layout;
pub use error::{Error, ErrorKind, Result};
pub use experts::{Experts, fuse_experts, load_experts};
pub use fp8_ops::linear::Activations;
pub use layer::Layer;
pub use linear::{fuse_linear, fuse_sparse};
pub use load::{Weight, fuse};
pub use raw::RawTensor;
pub use writer::Writer;
