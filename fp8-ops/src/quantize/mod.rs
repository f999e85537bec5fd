//! Casts, and quantization: from values to FP8 codes with scales, and back.
//!
//! Each op's file checks its arguments, then calls the C API on a GPU and `cpu` otherwise.

mod amax;
mod cast;
mod checks;
mod count;
mod cpu;
mod delayed;
mod dequantize;
mod entry;
mod job;
mod matrices;
mod options;
mod scaling;
mod source;

pub use amax::{amax, amax_into, amax_workspace_size};
pub use cast::{cast, cast_into};
pub(crate) use checks::{check_high_precision, check_shape};
pub use count::{count_codes, count_codes_into};
pub(crate) use cpu::{RUN, chunks, combine, load, store};
pub use delayed::{AmaxChoice, DelayedOptions, DelayedScaling};
pub use dequantize::{dequantize, dequantize_as, dequantize_into};
pub use entry::{
    quantize, quantize_both, quantize_into, quantize_shape, quantize_with, quantize_workspace_size,
    requantize,
};
pub use options::QuantizeOptions;
pub use scaling::{ScaleRule, Scaling};
pub(crate) use source::Producer;
pub use source::Source;
