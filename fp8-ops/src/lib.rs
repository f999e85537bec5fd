//! FP8 quantization and GEMMs, on NVIDIA GPUs and on the CPU.
//!
//! A value is stored as an 8-bit *code*, and a block of values shares an f32 *scale*:
//! `real = code × scale`.
//!
//! | to | use |
//! |---|---|
//! | hold values, or codes with their scales | [`Tensor`], [`ScaledTensor`], [`Granularity`] |
//! | run a model's layers | [`FrozenLinear`](linear::FrozenLinear), [`FrozenMlp`](linear::FrozenMlp), [`FrozenExperts`](experts::FrozenExperts) |
//! | train them | [`linear`], [`experts`] |
//! | go to FP8 and back | [`quantize()`], [`dequantize`], [`cast`] |
//! | fuse a norm, an activation or a gather with a layer or a quantization | [`Source`] |
//! | multiply | [`scaled_mm`], [`weight_only_mm`], [`gated_mm`], [`batched_mm`], [`grouped_mm`] |
//! | sort tokens by expert, and sum their results | [`route`], [`combine_rows`] |
//! | choose or tune a kernel | [`MatmulOptions`], [`Autotuner`], [`Backend`] |
//! | order and replay work | [`Device`], [`Stream`], [`Graph`] |
//!
//! ```
//! use fp8_ops::linear::{Activations, FrozenLinear};
//! use fp8_ops::{DType, Device, Granularity, MatmulOptions, Source, Tensor, Workspace};
//!
//! let device = Device::cpu(); // or Device::cuda(0)?
//! let weight = Tensor::from_slice(&device, &[7.0f32, 1.0, -14.0, 2.0], [2, 2])?;
//! let layer = FrozenLinear::quantize(&weight, None, Activations::Dynamic(Granularity::PerRow))?;
//!
//! // y = x · weightᵀ, with both in FP8.
//! let x = Tensor::from_slice(&device, &[7.0f32, -7.0], [1, 2])?;
//! let mut y = layer.forward(&x)?;
//! assert_eq!(y.to_vec::<f32>()?, [42.0, -112.0]);
//!
//! // y += rms_norm(x) · weightᵀ, with no allocation.
//! let options = MatmulOptions::new(DType::F32).add_to_output(true);
//! let mut workspace = Workspace::new(&device, layer.workspace_size_for_rows(1, &options)?)?;
//! let stream = device.default_stream();
//! layer.forward_into(&stream, Source::rms_norm(&x), &options, &mut y, &mut workspace)?;
//! assert_eq!(y.to_vec::<f32>()?[0].round(), 48.0);
//! # Ok::<(), fp8_ops::Error>(())
//! ```
//!
//! An op allocates its result and runs on the device's default stream. Its `_into` form takes a
//! stream and an output, so a graph can capture it. Bad input is an [`Error`] that names the
//! argument and the rule, and the output is then unchanged.
//!
//! This crate re-exports `fp8-core`, so this one dependency is enough. `fp8-checkpoint` loads and
//! writes models, and `fp8-sparse` adds 2:4 sparse weights. The `cuda` feature adds the GPU, and
//! `float8` lets tensors take that crate's types.

mod activation;
mod autotune;
pub mod experts;
pub mod linear;
mod matmul;
mod offsets;
mod quantize;
mod rows;
mod sgemm;
mod vendor;

pub use activation::Activation;
pub use autotune::Autotuner;
pub use fp8_core::*;
pub use matmul::{
    Accumulation, Backend, GatedOutput, Groups, MatmulOptions, MatmulProblem, Plan, ScaledBatch,
    batched_mm, batched_mm_into, batched_mm_shape, gated_mm, gated_mm_into, grouped_gated_mm,
    grouped_gated_mm_into, grouped_mm, grouped_mm_into, grouped_mm_shape, scaled_mm,
    scaled_mm_amax_into, scaled_mm_into, scaled_mm_shape, weight_only_mm, weight_only_mm_into,
    weight_only_mm_shape,
};
pub use offsets::padded_group_cols;
pub use quantize::*;
pub use rows::*;
pub use vendor::VendorLibrary;

/// What `fp8-sparse` and the Python module are built from. It is not part of the public API.
#[doc(hidden)]
pub mod plumbing {
    pub use fp8_core::plumbing::*;

    pub use crate::linear::saved::SavedPart;
    pub use crate::matmul::{
        Matmul, PackedWeight, WeightParts, check_granularity, check_tensor_core_format,
    };
}
