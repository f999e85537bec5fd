//! FP8 layers for candle, for inference and training, on NVIDIA GPUs and on the CPU.
//!
//! | to | use |
//! |---|---|
//! | open candle's device, which everything else needs | [`Bridge`] |
//! | run a layer of an FP8 checkpoint, dense or 2:4 sparse, or quantize one as it loads | [`FrozenLinear`] |
//! | fuse a norm or an activation into a layer | [`Source`] |
//! | run a gated MLP, or a mixture of them | [`FrozenMlp`], [`FrozenExperts`] |
//! | train with FP8 GEMMs | [`Linear`] |
//! | train under FP8's rounding | [`fake_quantize`] |
//! | run any other op on candle's tensors | [`Call`] |
//!
//! This quantizes one of candle's layers, and runs it with the norm before it:
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use fp8_candle::{Activations, Bridge, FrozenLinear, Granularity, Source};
//!
//! let device = Device::Cpu; // or Device::new_cuda(0)?
//! let bridge = Bridge::new(&device)?;
//! let original = candle_nn::Linear::new(Tensor::randn(0f32, 0.1, (192, 64), &device)?, None);
//! let per_token = Activations::Dynamic(Granularity::PerRow);
//! let layer = FrozenLinear::quantize(&bridge, &original, per_token)?;
//!
//! let x = Tensor::randn(0f32, 1.0, (8, 64), &device)?;
//! let norm_weight = Tensor::ones(64, DType::F32, &device)?;
//! let y = layer.forward_fused(Source::rms_norm(&x, &norm_weight, 1e-5))?;
//! assert_eq!(y.dims(), [8, 192]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! The example `generate` runs whole Llama, Qwen3 and Qwen3-MoE models from FP8 checkpoints.
//!
//! With the `cuda` feature, inputs and results go in and out with no copy, and the forward and
//! backward passes run on candle's stream. Results and workspaces come from candle's allocator, but
//! a frozen layer's weights are in this library's own memory pool. On the CPU, FP8 is emulated.

mod autograd;
mod bridge;
mod call;
mod cast;
mod frozen;
mod linear;
mod parameters;

pub use bridge::Bridge;
pub use call::{Call, Input, Output};
pub use cast::fake_quantize;
pub use fp8_checkpoint::{self, Checkpoint};
pub use fp8_ops::linear::{Activations, Recipe};
pub use fp8_ops::{self, Activation, Format, Granularity};
pub use frozen::{FrozenExperts, FrozenLinear, FrozenMlp, Source};
pub use linear::Linear;

/// Compiles the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
