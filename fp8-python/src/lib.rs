//! `fp8_torch._native`: the ops of `fp8-ops` over raw pointers and streams.
//!
//! It knows nothing of PyTorch's ABI, so one build serves every version. Only the package's own
//! Python calls it, with descriptions of tensors that stay alive for the call.

mod autotune;
mod call;
mod matmul;
mod quantize;
mod sparse;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    autotune::register(module)?;
    call::register(module)?;
    quantize::register(module)?;
    sparse::register(module)?;
    matmul::register(module)
}
