//! FP8 formats, tensors, devices and streams.
//!
//! A [`Tensor`] lives on a [`Device`], and work on it goes on a [`Stream`]. A [`ScaledTensor`]
//! pairs FP8 codes with their scales: `real = code × scale`. The ops are in `fp8-ops`, which
//! re-exports this crate.

mod batch;
mod buffer;
mod capture;
mod device;
mod dtype;
mod error;
mod format;
mod gpu;
mod graph;
mod launch;
mod placement;
#[doc(hidden)]
pub mod plumbing;
mod scaled;
mod stream;
mod tensor;
mod workspace;

pub use batch::{BatchMut, BatchRef};
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use format::*;
pub use graph::Graph;
pub use half::{bf16, f16};
pub use scaled::{Granularity, ScaledTensor, ScaledTensorMut, ScaledTensorRef};
pub use stream::Stream;
pub use tensor::{Shape, Tensor, TensorMut, TensorRef};
pub use workspace::Workspace;
