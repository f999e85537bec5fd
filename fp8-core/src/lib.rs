//! FP8 formats, tensors, devices and streams.

mod format;

pub use format::*;
