//! FP8 quantization and GEMMs, on NVIDIA Hopper and on the CPU.
//!
//! It re-exports `fp8-core`, so this one dependency is enough. The `cuda` feature adds the GPU.

mod autotune;
pub mod linear;
mod matmul;
mod quantize;
mod rows;
mod vendor;

pub use autotune::Autotuner;
pub use fp8_core::*;
pub use matmul::*;
pub use quantize::*;
pub use rows::*;
pub use vendor::VendorLibrary;
