//! The oracle and the helpers of the integration tests.

pub mod child;
mod data;
mod harness;
pub mod matmul;
pub mod oracle;

pub use data::{Random, download, upload};
pub use harness::{assert_error, gpu};
pub use oracle::sqnr;

/// The dtypes of values that are not quantized.
pub const HIGH_PRECISION: [fp8_core::DType; 3] = {
    use fp8_core::DType::{BF16, F16, F32};
    [F32, F16, BF16]
};

/// Runs the examples of the GEMM's manual page.
#[cfg(doctest)]
#[doc = include_str!("../../docs/gemm.md")]
struct GemmPage;

/// Runs the examples of the page on quantization.
#[cfg(doctest)]
#[doc = include_str!("../../docs/quantization.md")]
struct QuantizationPage;

/// Runs the examples of the page on inference, one of which needs cudarc.
#[cfg(all(doctest, feature = "cuda"))]
#[doc = include_str!("../../docs/inference.md")]
struct InferencePage;

/// Runs the examples of the page on 2:4 sparsity.
#[cfg(doctest)]
#[doc = include_str!("../../docs/sparse.md")]
struct SparsePage;

/// Runs the examples of the page on training.
#[cfg(doctest)]
#[doc = include_str!("../../docs/training.md")]
struct TrainingPage;

/// Compiles the examples of the page on checkpoints.
#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
struct CheckpointsPage;

/// Runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

/// Runs the example of the back ends' manual page.
#[cfg(doctest)]
#[doc = include_str!("../../docs/backends.md")]
struct BackendsPage;
