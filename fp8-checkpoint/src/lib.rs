//! Opens FP8 models as they are published, and hands out their layers ready to run, or as
//! scaled tensors.
//!
//! It reads the compressed-tensors, `fp8`, ModelOpt and `fbgemm_fp8` layouts, sharded or not. Files
//! are memory-mapped, and codes are never requantized. The `cli` feature, which is on by default,
//! builds the `fp8` command. The `cuda` feature lets layers load onto a GPU.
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

mod bitmask;
mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod error;
mod files;
mod layer;
mod linear;
mod load;
mod stored;

pub use checkpoint::Checkpoint;
pub use config::Layout;
pub use error::{Error, Result};
pub use fp8_ops::linear::Activations;
pub use layer::Layer;
pub use linear::fuse_linear;
pub use load::{Weight, fuse};
