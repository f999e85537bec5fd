//! `fp8_torch._native`: the library's ops on PyTorch's tensors.
//!
//! It reads tensors through their Python attributes and knows nothing of PyTorch's ABI, so one
//! build serves every version. Only the package's own Python calls it.

#![expect(
    clippy::too_many_arguments,
    reason = "an op's arguments are those of its PyTorch schema, which has no structs"
)]

mod autotune;
mod batched;
mod call;
mod error;
mod gemm;
mod linear;
mod matmul;
mod quantize;
mod rows;
mod sparse;
mod tensor;
mod torch;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    autotune::register(module)?;
    batched::register(module)?;
    call::register(module)?;
    gemm::register(module)?;
    linear::register(module)?;
    quantize::register(module)?;
    rows::register(module)?;
    sparse::register(module)?;
    matmul::register(module)
}
