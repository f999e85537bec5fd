"""2:4 pruning, compression and the sparse GEMM."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from . import _autotune, _native
from ._raw import RawTensor, current_stream, raw, raw_optional

RawWeight: TypeAlias = tuple[RawTensor, RawTensor, tuple[int, int], str]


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


def _raw_weight(weight: SparseWeight) -> RawWeight:
    if not isinstance(weight, SparseWeight):
        raise TypeError(
            f"`weight` must come from `sparse_compress`, but it is a {type(weight).__name__}"
        )
    packed, scales = raw("weight", weight.packed), raw("weight.scales", weight.scales)
    return packed, scales, weight.shape, str(weight.dtype)


def sparse_prune(x: torch.Tensor, scores: torch.Tensor | None = None) -> torch.Tensor:
    """Keeps two values in each group of four along the last axis, and zeroes the others.

    It keeps those with the highest `scores`, or by default the largest magnitudes. NaN is the
    highest, and a tie goes to the lower column. Without retraining, this costs a model accuracy.
    """
    source = raw("x", x)
    out = x.new_empty(x.shape)
    _native.sparse_prune(
        current_stream(source), source, raw_optional("scores", scores), raw("out", out)
    )
    return out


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
    source = raw("codes", codes)
    stream = current_stream(source)
    size = _native.sparse_packed_size(stream, source, raw("scales", scales))
    packed = codes.new_empty(size, dtype=torch.uint8)
    _native.sparse_compress(stream, source, raw("packed", packed), prune)
    return SparseWeight(packed, scales, (codes.shape[0], codes.shape[1]), codes.dtype)


def sparse_decompress(weight: SparseWeight) -> torch.Tensor:
    """The weight's N×K codes, with their zeros."""
    source = _raw_weight(weight)
    out = weight.packed.new_empty(weight.shape, dtype=weight.dtype)
    _native.sparse_decompress(current_stream(source[0]), source, raw("out", out))
    return out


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
    a, b = raw("input", input), _raw_weight(weight)
    if out is None:
        shape = (*input.shape[:-1], weight.shape[0])
        out = input.new_empty(shape, dtype=out_dtype or torch.bfloat16)
    dtype, tuner = str(out_dtype or out.dtype), _autotune.current()
    _native.sparse_linear(
        current_stream(a),
        (a, raw("input_scales", input_scales)),
        b,
        raw_optional("bias", bias),
        raw("out", out),
        (dtype, use_fast_accum, plan, overlap, batch_invariant, sm_limit, tuner),
    )
    return out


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
    a, tuner = raw("input", input), _autotune.current()
    settings = (str(out_dtype), use_fast_accum, None, overlap, batch_invariant, sm_limit, tuner)
    return _native.list_sparse_plans(current_stream(a), a, _raw_weight(weight), settings)
