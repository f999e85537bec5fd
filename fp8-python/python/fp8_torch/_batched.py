"""The batched and the grouped GEMM."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from . import _native
from ._gemm import gemm_op, padded
from ._settings import Backend, flatten

Parameters = ParamSpec("Parameters")

_FLASHINFER_NAMES = {"A": "a", "B": "b", "A_scale": "a_scale", "B_scale": "b_scale"}


def _with_flashinfer_names(
    function: Callable[Parameters, torch.Tensor],
) -> Callable[Parameters, torch.Tensor]:
    @functools.wraps(function)
    def renaming(*args: Parameters.args, **keywords: Parameters.kwargs) -> torch.Tensor:
        for theirs, ours in _FLASHINFER_NAMES.items():
            if theirs in keywords and ours not in keywords:
                keywords[ours] = keywords.pop(theirs)
        return function(*args, **keywords)

    return renaming


@_with_flashinfer_names
def bmm_fp8(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    dtype: torch.dtype,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
    *,
    use_fast_accum: bool = False,
    plan: str | None = None,
    overlap: bool = True,
    sm_limit: int | None = None,
    pad_k: bool = False,
) -> torch.Tensor:
    """`(a @ b) * (a_scale * b_scale)` for a batch, with the arguments of FlashInfer's `bmm_fp8`.

        y = bmm_fp8(x, w.mT, x_scale, w_scale, torch.bfloat16)

    The first four may also be named `A`, `B`, `A_scale` and `B_scale`, as there. The other keywords
    and the errors are those of `scaled_mm`.

    Args:
        a: E4M3 or E5M2, B×M×K, with each matrix row-major. The batch may have any stride.
        b: E4M3 or E5M2, B×K×N, with each matrix column-major. One operand may be a lone matrix.
        a_scale: f32: one element, or for each matrix what `scaled_mm` takes, as in B×1×1 or B×M×1.
        b_scale: The same, as in B×1×1 or B×1×N.
        dtype: That of the B×M×N result.
        out: Where to write the result.
        backend: Whose kernels to run.
    """
    settings = flatten(dtype, use_fast_accum, backend, plan, overlap, sm_limit=sm_limit)
    if pad_k:
        a, b = padded(a, b)
    return _BMM(out, a, b, a_scale, b_scale, *settings)


def scaled_grouped_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    counts: torch.Tensor | None = None,
    expected_rows: int | None = None,
    out: torch.Tensor | None = None,
    backend: Backend = "auto",
    plan: str | None = None,
    overlap: bool = True,
    sm_limit: int | None = None,
    pad_k: bool = False,
) -> torch.Tensor:
    """Multiplies each group of rows by its own weight, as `torch._scaled_grouped_mm` does.

        y = scaled_grouped_mm(tokens, experts.mT, token_scales, expert_scales.mT, offs)

    Groups may have any size, zero included. Their sizes are read on the device, and clamped to fit.
    Rows that belong to no group are not written. Other arguments are those of `scaled_mm`.

    If `mat2` is a K×N matrix, `offs` divides K, and the result is G×M×N, as for the gradient of the
    experts' weights. The scales are then G·M and G·N values, with those of each group in turn. Both
    operands are copied to align their groups, which `grouped_linear` has no need to.

    Args:
        input: E4M3 or E5M2. M×K with `offs`, and otherwise G×M×K.
        mat2: E4M3 or E5M2, G×K×N, with each matrix column-major.
        scale_a: What `scaled_mm` takes for each matrix. Row scales may lack their last axis.
        scale_b: The same: G×1×N or G×N for rows, and G×⌈K/128⌉×⌈N/128⌉ for blocks.
        offs: G int32: the row at which each group ends.
        bias: N values, or G×N.
        out_dtype: By default the dtype of `out`, or else bf16.
        counts: G int32, in place of `offs`: how many rows of each matrix of `input` are in use.
        expected_rows: The rows of an average group, to guide the planner. By default, all in use.
    """
    if pad_k:
        input, mat2 = padded(input, mat2)
    operands = input, mat2, scale_a, scale_b, offs, counts, bias, scale_result, expected_rows
    settings = flatten(out_dtype, use_fast_accum, backend, plan, overlap, sm_limit=sm_limit)
    return _GROUPED(out, *operands, *settings)


def _batch_shape(a: torch.Tensor, b: torch.Tensor, *_: Any) -> tuple[int, ...]:
    return *(a.shape[:-2] or b.shape[:-2]), *a.shape[-2:-1], *b.shape[-1:]


def _grouped_shape(input: torch.Tensor, mat2: torch.Tensor, *rest: Any) -> tuple[int, ...]:
    offs = rest[2]
    groups = offs.shape[:1] if offs is not None and mat2.dim() == 2 else ()
    return *groups, *input.shape[:-1], *mat2.shape[-1:]


_BMM = gemm_op(
    "bmm_fp8", "Tensor a, Tensor b, Tensor a_scale, Tensor b_scale", _native.bmm, _batch_shape
)
_GROUPED = gemm_op(
    "scaled_grouped_mm",
    "Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? offs, Tensor? counts, "
    "Tensor? bias, Tensor? scale_result, SymInt? expected_rows",
    _native.scaled_grouped_mm,
    _grouped_shape,
    default_dtype=torch.bfloat16,
    flops=lambda input, mat2, *_: 2 * math.prod((*input.shape, *mat2.shape[-1:])),
)
