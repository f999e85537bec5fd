//! FP8 CUDA kernels for NVIDIA GPUs, and raw bindings to their C API.
//!
//! Items keep the names that they have in `fp8.h`. Types and constants are always present. The
//! `cuda` feature compiles the kernels and adds the functions; it needs no GPU and no driver.
//! Most programs want the safe API of `fp8-ops` instead.
//!
//! | to | call | with |
//! |---|---|---|
//! | open a GPU | `fp8_context_create` | [`FP8_ABI_VERSION`] |
//! | quantize, with a fused norm or activation | `fp8_quantize` | [`fp8_quantize_args`] |
//! | multiply: dense, batched, grouped or weight-only | `fp8_gemm` | [`fp8_gemm_args`] |
//! | multiply by a 2:4 sparse weight | `fp8_sparse_gemm` | [`fp8_gemm_args`] |
//! | sort tokens by expert | `fp8_route` | [`fp8_route_args`] |
//! | learn why a call failed | `fp8_last_error` | |
//!
//! ```no_run
//! # #[cfg(feature = "cuda")] {
//! use std::{ffi::CStr, ptr};
//! use fp8_sys::*;
//!
//! let mut context = ptr::null_mut();
//! // SAFETY: the context is used only once it is made, and the message is a C string.
//! unsafe {
//!     if fp8_context_create(FP8_ABI_VERSION, 0, 0, &mut context) != FP8_SUCCESS {
//!         panic!("{:?}", CStr::from_ptr(fp8_last_error()));
//!     }
//!     println!("GPU 0 is an sm_{}", fp8_context_compute_capability(context));
//!     fp8_context_destroy(context);
//! }
//! # }
//! ```
//!
//! `include/fp8.h` opens with a whole linear layer.
//!
//! # Building with `cuda`
//!
//! The build needs Linux, a C++17 compiler, nvcc 12.8 or later and the headers of CUTLASS 4. It
//! uses the system's nvcc and `CUTLASS_DIR` when they are present, and otherwise fetches NVIDIA's
//! pinned wheels with pip. Those and the compiled objects are kept in the user's cache.
//!
//! | variable | meaning |
//! |---|---|
//! | `NVCC`, `CUDA_HOME`, `CUDA_PATH` | The compiler or the toolkit to use, ahead of `PATH` and `/usr/local/cuda` |
//! | `CUTLASS_DIR` | The absolute path of a CUTLASS checkout, or of any folder that holds its `include` |
//! | `FP8_CUDA_ARCHS` | The GPUs to compile for, as in `86,89`. The default serves all, and takes longer |
//! | `CXX`, `CXXFLAGS` | The host compiler and its extra flags |
//! | `FP8_CACHE_DIR` | The cache, by default `$XDG_CACHE_HOME/fp8` or `~/.cache/fp8` |
//! | `FP8_DENY_WARNINGS=1` | Fail on compiler warnings, register spills and serialized wgmma |
//! | `CARGO_NET_OFFLINE=true` | Fetch nothing, as with cargo's `--offline` and `--frozen` |
//!
//! # For dependent build scripts
//!
//! `DEP_FP8_INCLUDE` is the folder of `fp8.h`. With `cuda`, `DEP_FP8_LIB` is the folder of
//! `libfp8.a`, and `DEP_FP8_CUDA_INCLUDE` and `DEP_FP8_CUDA_LIB` locate the CUDA runtime.

#![no_std]

#[allow(missing_docs, non_camel_case_types, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;

pub use bindings::*;

// What `fp8-ops` needs around a vendor's GEMM, from `csrc/vendor/fill.h`. It is not API.
#[cfg(feature = "cuda")]
unsafe extern "C" {
    #[doc(hidden)]
    pub fn fp8_internal_fill(
        context: *mut fp8_context,
        out: *const fp8_matrix,
        values: *const core::ffi::c_void,
        row_step: i64,
        col_step: i64,
        add: i32,
        stream: *mut core::ffi::c_void,
    ) -> fp8_status;
}
