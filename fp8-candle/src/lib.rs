//! FP8 layers for candle, for inference and training, on NVIDIA Hopper and on the CPU.
//!
//! | to | use |
//! |---|---|
//! | run an FP8 checkpoint, or quantize a model as it loads | [`FrozenLinear`] |
//! | run a mixture of experts | [`FrozenExperts`] |
//! | train with FP8 GEMMs | [`Linear`] |
//! | train under FP8's rounding | [`fake_quantize`] |
//! | run any other op on candle's tensors | [`Call`] |
//!
//! Each needs a [`Bridge`] to candle's device. With the `cuda` feature, candle's tensors go in and
//! out with no copy, and all work is on candle's stream. Results and workspaces come from
//! candle's allocator, but a frozen layer's weights come from this library's own memory pool.
//! On the CPU, FP8 is emulated.

mod autograd;
mod bridge;
mod call;
mod cast;
mod experts;
mod frozen;
mod linear;
mod parameters;

pub use bridge::Bridge;
pub use call::{Call, Input, Output};
pub use cast::fake_quantize;
pub use experts::FrozenExperts;
pub use fp8_checkpoint::{self, Checkpoint};
pub use fp8_ops::linear::{Activations, Recipe};
pub use fp8_ops::{self, Activation, Format, Granularity};
pub use frozen::FrozenLinear;
pub use linear::Linear;

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
