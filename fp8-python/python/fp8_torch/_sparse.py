"""2:4 pruning, compression and the sparse GEMM."""

from dataclasses import dataclass
from typing import Any

import torch

from . import _autotune, _native
from ._gemm import gemm_op
from ._ops import Op, check_tensor
from ._settings import flatten


@dataclass(frozen=True)
class SparseWeight:
    """A 2:4 sparse N×K weight, as `sparse_compress` packs it for the tensor cores.

    The layout of `packed` is private to one version of the library, and other bytes there may
    fault the GPU. To keep a weight, store `sparse_decompress(weight)` and its scales.
    """

    packed: torch.Tensor
    scales: torch.Tensor
    shape: tuple[int, int]
    dtype: torch.dtype


_WEIGHT_SCHEMA = "Tensor packed, Tensor scales, SymInt[2] shape, ScalarType dtype"


def _fields(
    weight: SparseWeight,
) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int], torch.dtype]:
    if not isinstance(weight, SparseWeight):
        raise TypeError(
            f"`weight` must come from `sparse_compress`, but it is a {type(weight).__name__}"
        )
    return weight.packed, weight.scales, weight.shape, weight.dtype


def sparse_prune(x: torch.Tensor, scores: torch.Tensor | None = None) -> torch.Tensor:
    """Keeps two values in each group of four along the last axis, and zeroes the others.

    It keeps those with the highest `scores`, or by default the largest magnitudes. NaN is the
    highest, and a tie goes to the lower column. Without retraining, this costs a model accuracy.
    """
    return _PRUNE.new(x, scores)


def sparse_compress(
    codes: torch.Tensor, scales: torch.Tensor, *, prune: bool = False
) -> SparseWeight:
    """Packs a quantized weight for `sparse_linear`.

    Args:
        codes: E4M3 or E5M2, N×K. K is a multiple of 32.
        scales: f32, one element or N×1. The result refers to it.
        prune: Keep the two largest of each group of four. By default a group with more than two
            non-zeros is an error, and to check that synchronizes and cannot be captured.

    Raises:
        ValueError: An argument breaks a rule. For the pattern, it names the row and the columns.
    """
    packed = _COMPRESS.new(codes, scales, prune)
    return SparseWeight(packed, scales, (codes.shape[0], codes.shape[1]), codes.dtype)


def sparse_decompress(weight: SparseWeight) -> torch.Tensor:
    """The weight's N×K codes, with their zeros."""
    return _DECOMPRESS.new(*_fields(weight))


def sparse_linear(
    input: torch.Tensor,
    input_scales: torch.Tensor,
    weight: SparseWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: torch.Tensor | None = None,
    plan: str | None = None,
    overlap: bool = True,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> torch.Tensor:
    """`(input @ weight.T) * (input_scales * weight.scales.T) + bias`.

        weight = sparse_compress(*quantize(sparse_prune(w), granularity="row"))
        y = sparse_linear(*quantize(x, granularity="row"), weight)

    `out_dtype` is by default that of `out`, or else bf16, and `plan` is a name from
    `list_sparse_plans`. The other arguments, and the errors, are those of `scaled_mm`.
    """
    settings = flatten(out_dtype, use_fast_accum, "auto", plan, overlap, batch_invariant, sm_limit)
    return _LINEAR(out, input, input_scales, *_fields(weight), bias, *settings)


def list_sparse_plans(
    input: torch.Tensor,
    weight: SparseWeight,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
    *,
    overlap: bool = True,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> list[str]:
    """`list_plans`, for this call of `sparse_linear`."""
    check_tensor("list_sparse_plans", "input", input)
    settings = flatten(out_dtype, use_fast_accum, "auto", None, overlap, batch_invariant, sm_limit)
    return _native.list_sparse_plans(input, *_fields(weight), *settings, _autotune.current())


def _new_packed(codes: torch.Tensor, *_: Any) -> torch.Tensor:
    size = _native.sparse_packed_size([int(size) for size in codes.shape])
    return codes.new_empty(size, dtype=torch.uint8)


def _product_shape(
    input: torch.Tensor, _input_scales: Any, _packed: Any, _scales: Any, shape: list[int], *_: Any
) -> tuple[int, ...]:
    return *input.shape[:-1], shape[0]


_PRUNE = Op[torch.Tensor](
    "sparse_prune",
    "Tensor x, Tensor? scores",
    _native.sparse_prune,
    lambda x, _: x.new_empty(x.shape),
)
_COMPRESS = Op(
    "sparse_compress",
    "Tensor codes, Tensor scales, bool prune",
    _native.sparse_compress,
    _new_packed,
)
_DECOMPRESS = Op[torch.Tensor](
    "sparse_decompress",
    _WEIGHT_SCHEMA,
    _native.sparse_decompress,
    lambda packed, _, shape, dtype: packed.new_empty(shape, dtype=dtype),
)
_LINEAR = gemm_op(
    "sparse_linear",
    f"Tensor input, Tensor input_scales, {_WEIGHT_SCHEMA}, Tensor? bias",
    _native.sparse_linear,
    _product_shape,
    torch.bfloat16,
)
