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
mod checkpoint;
mod error;
mod experts;
mod frozen;
mod gemm;
mod linear;
mod matmul;
mod quantize;
mod recompute;
mod replay;
mod rows;
mod sparse;
mod support;
mod tensor;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        autotune::Autotuner,
        batched::{bmm, scaled_grouped_mm},
        call::{empty, warm_up},
        checkpoint::{Checkpoint, plan_checkpoint},
        experts::{
            frozen_experts, grouped_forward, grouped_grad_input, grouped_grad_weight,
            grouped_weight_codes, quantize_scatter, route,
        },
        frozen::{FrozenHandle, frozen_forward},
        gemm::last_backend,
        linear::{
            describe_recipe, linear_backward, linear_forward, linear_resume, recipe_casts,
            saved_layout,
        },
        matmul::{list_plans, scaled_mm, weight_only_mm},
        quantize::{amax, cast, count_codes, dequantize, quantize, quantize_both},
        recompute::quantize_backward,
        replay::count_replays,
        rows::{combine_rows, combine_rows_backward},
        sparse::{
            list_sparse_plans, sparse_compress, sparse_decompress, sparse_linear,
            sparse_packed_size, sparse_prune,
        },
        support::{check_support, compute_capability},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
