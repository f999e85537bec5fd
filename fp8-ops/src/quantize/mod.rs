//! Casts, and quantization: from values to FP8 codes with scales, and back.
//!
//! Each op's file checks its arguments, then calls the C API on a GPU and `cpu` otherwise.

mod amax;
mod batch_mut;
mod cast;
mod checks;
mod count;
mod cpu;
mod delayed;
mod dequantize;
mod entry;
mod grouped;
mod job;
mod matrices;
mod options;
mod scaling;
mod scatter;
mod source;

pub use amax::{amax, amax_into, amax_workspace_size};
pub use batch_mut::ScaledBatchMut;
pub(crate) use cast::round_into;
pub use cast::{cast, cast_into};
pub(crate) use checks::{check_high_precision, check_indices, check_shape};
pub use count::{count_codes, count_codes_into};
pub(crate) use cpu::{
    RUN, chunks, combine, convert as convert_on_cpu, load, named_row, quantize as quantize_on_cpu,
    store,
};
pub use delayed::{AmaxChoice, DelayedOptions, DelayedScaling};
pub use dequantize::{dequantize, dequantize_as, dequantize_into};
pub use entry::{
    quantize, quantize_both, quantize_into, quantize_shape, quantize_with, quantize_workspace_size,
    requantize,
};
pub use grouped::{
    quantize_batched, quantize_batched_into, quantize_grouped_into, quantize_grouped_workspace_size,
};
pub use options::QuantizeOptions;
pub use scaling::{ScaleRule, Scaling};
pub use scatter::quantize_scatter_into;
pub use source::{IntoSource, Source};
