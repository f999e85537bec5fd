//! FP8 quantization and GEMMs, on NVIDIA GPUs and on the CPU.
//!
//! It re-exports `fp8-core`, so this one dependency is enough. The `cuda` feature adds the GPU, and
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
