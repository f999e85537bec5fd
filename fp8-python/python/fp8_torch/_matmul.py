"""The dense GEMM."""

import torch

from . import _autotune, _native
from ._gemm import gemm_op, padded
from ._ops import check_tensor
from ._settings import Backend, flatten


def scaled_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: torch.Tensor | None = None,
    add_to_output: bool = False,
    pad_k: bool = False,
    backend: Backend = "auto",
    plan: str | None = None,
    overlap: bool = True,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> torch.Tensor:
    """`(input @ mat2) * (scale_a * scale_b) + bias`, with the arguments of `torch._scaled_mm`.

    Unlike that op, it takes any N, E5M2 on both sides, leading axes on `input`, and each side's
    scaling, the bias's dtype and the output's independently.

        y = scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16)

    Args:
        input: E4M3 or E5M2, M×K, row-major. K is a multiple of 16, unless `pad_k` is set.
        mat2: E4M3 or E5M2, K×N, column-major: the transpose of an N×K weight.
        scale_a: f32: one element, M×1, or M×⌈K/128⌉ for 1×128 blocks. ⌈M/128⌉×⌈K/128⌉ for
            128×128 blocks costs a copy.
        scale_b: f32: one element or 1×N. Against 1×128 blocks, ⌈K/128⌉×⌈N/128⌉ or ⌈K/128⌉×N.
            Block scales cost a copy unless `scale_a` and `scale_b.T` are contiguous.
        bias: N values in f32, f16 or bf16.
        scale_result: For FP8 output, one f32 that multiplies the result before it saturates.
            As in PyTorch, any other output ignores it.
        out_dtype: By default the dtype of `out`, or else that of `input`.
        use_fast_accum: Do not promote the accumulators to f32. The error grows with K.
        out: Where to write the result. It overlaps no input.
        add_to_output: Add the result to what `out` holds, in f32, and round once. `out` is f32, f16
            or bf16, and needs no gradient.
        pad_k: Take any K. If it is no multiple of 16, both operands are copied and padded.
        backend: Whose kernels to run.
        plan: A name from `list_plans`, to override the planner and `autotune`.
        overlap: Let the kernel start while the one before it ends (PDL). Results are the same.
        batch_invariant: Make a row's bits depend neither on M nor on its position.
        sm_limit: The most SMs to occupy, to leave room for communication.

    Raises:
        ValueError: An argument breaks a rule.
        RuntimeError: The GPU is older than Ampere, or CUDA failed.
    """
    if add_to_output and out is None:
        raise ValueError(
            "scaled_mm: `add_to_output` needs a tensor to add to, but `out` is None; pass `out`"
        )
    if pad_k:
        input, mat2 = padded(input, mat2)
    settings = flatten(out_dtype, use_fast_accum, backend, plan, overlap, batch_invariant, sm_limit)
    return _SCALED_MM(
        out, input, mat2, scale_a, scale_b, bias, scale_result, add_to_output, *settings
    )


def list_plans(
    input: torch.Tensor,
    mat2: torch.Tensor,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    overlap: bool = True,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> list[str]:
    """The plans that can serve this call of `scaled_mm`, by rising estimated time.

    The first is the one that it uses by default: a choice of `autotune` moves to the front. The CPU
    has none. Names may change between versions of the library.
    """
    check_tensor("list_plans", "input", input)
    check_tensor("list_plans", "mat2", mat2)
    settings = flatten(out_dtype, use_fast_accum, "auto", None, overlap, batch_invariant, sm_limit)
    return _native.list_plans(input, mat2, *settings, _autotune.current())


_SCALED_MM = gemm_op(
    "scaled_mm",
    "Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias, "
    "Tensor? scale_result, bool add_to_output",
    _native.scaled_mm,
)
