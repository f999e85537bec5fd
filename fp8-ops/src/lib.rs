//! FP8 quantization and GEMMs, on NVIDIA Hopper and on the CPU.

mod quantize;

pub use quantize::*;
