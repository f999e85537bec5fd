//! FP8 formats, tensors, devices and streams.
//!
//! An FP8 *code* is one byte, whose range is narrow. So codes come with f32 *scales*, and the value
//! that one stands for is `code × scale`. This crate holds and moves them. The ops that compute with
//! them are in `fp8-ops`, which re-exports all of it.
//!
//! | to | use |
//! |---|---|
//! | encode or decode one value | [`Format`] |
//! | choose the CPU or a GPU | [`Device`] |
//! | hold an array, or view one | [`Tensor`], [`TensorRef`], [`TensorMut`] |
//! | pair codes with their scales | [`ScaledTensor`], [`Granularity`] |
//! | view a stack of matrices | [`BatchRef`], [`BatchMut`] |
//! | queue work, and give it scratch memory | [`Stream`], [`Workspace`] |
//! | record work once, and replay it | [`Stream::capture`], [`Graph`] |
//! | tell why a call failed | [`Error`], [`ErrorKind`] |
//!
//! ```
//! use fp8_core::{DType, Device, Format, Granularity, ScaledTensor, Tensor};
//!
//! // Two rows of E4M3 codes, and a scale for each row.
//! let device = Device::cpu();
//! let codes = Tensor::from_codes(&device, &[0x38, 0x40, 0xB8, 0x7E], Format::E4M3, [2, 2])?;
//! let scales = Tensor::from_slice(&device, &[0.5f32, 0.25], [2, 1])?;
//! let x = ScaledTensor::from_parts(codes, scales, Granularity::PerRow, DType::BF16)?;
//!
//! let (code, scale) = (x.codes().to_vec::<u8>()?[3], x.scales().to_vec::<f32>()?[1]);
//! assert_eq!(x.format().decode(code) * scale, 112.0); // 448 × 0.25
//! # Ok::<(), fp8_core::Error>(())
//! ```
//!
//! | feature | adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs. The driver is loaded at run time |
//! | `cudarc-0_19` | `cuda`, and safe conversions of cudarc's streams and slices. Start at `Stream::from_cudarc` |
//! | `float8` | The `float8` crate's types as [`Element`]s |

mod batch;
mod buffer;
mod capture;
mod device;
mod dtype;
mod error;
mod format;
mod gpu;
mod graph;
#[cfg(feature = "cudarc-0_19")]
mod interop;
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
#[cfg(feature = "cudarc-0_19")]
pub use interop::{CudarcScope, CudarcView, CudarcViewMut};
pub use scaled::{Granularity, ScaledTensor, ScaledTensorMut, ScaledTensorRef};
pub use stream::Stream;
pub use tensor::{Shape, Tensor, TensorMut, TensorRef};
pub use workspace::Workspace;
