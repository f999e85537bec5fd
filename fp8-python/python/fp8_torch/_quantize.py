"""Casts and quantization."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, get_args

import torch

from . import _native
from ._ops import Op, apply, check_tensor, empty
from ._sources import SOURCE_SCHEMA, Granularity, RmsNorm, Source, describe

Quantized: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""Codes and their f32 scales: `real = code * scale`."""

BLOCK = 128


def cast(x: torch.Tensor, dtype: torch.dtype, *, saturate: bool = True) -> torch.Tensor:
    """Converts f32, f16 or bf16 to FP8 or back, with no scale.

    Unlike `Tensor.to`, it clamps values beyond the format's range, unless `saturate` is False.
    """
    return _CAST.new(x, dtype, saturate)


def amax(x: torch.Tensor, granularity: Granularity = "tensor") -> torch.Tensor:
    """The largest magnitude of each block, in f32 and shaped like the scales.

    Ranks can all-reduce it with MAX, then pass it to `quantize` as `amax`.
    """
    return _AMAX.new(x, granularity)


def quantize(
    x: Source,
    dtype: torch.dtype = torch.float8_e4m3fn,
    granularity: Granularity = "tensor",
    *,
    multiplier: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
    power_of_two: bool = False,
    margin: int = 0,
    max_amax: float | None = None,
    max_multiplier: float | None = None,
    amax_out: torch.Tensor | None = None,
    transpose: bool = False,
    per_matrix: bool = False,
) -> Quantized:
    """Returns FP8 codes and f32 scales, which keep the axes of `x`: per row, M×K has M×1.

    By default each block's multiplier is `largest / max(amax, 1e-12)`, and its scale the inverse.

        codes, scales = quantize(RmsNorm(x, weight), granularity="row")

    Args:
        x: A tensor of f32, f16 or bf16, or a `LayerNorm`, `RmsNorm`, `SiluMul`, `Gather` or
            `Scaled`.
        dtype: Any FP8 dtype.
        granularity: The blocks of the result. The first four of those take "tensor", "row" and
            "1x128".
        multiplier: One f32 for each block, to multiply by.
        scale: One f32 for each block, to divide by.
        amax: One f32 for each block, to use in place of the block's own amax.
        power_of_two: Round each multiplier down to a power of two.
        margin: Divide each multiplier by 2 to this power.
        max_amax: A cap on amax.
        max_multiplier: A cap on each multiplier.
        amax_out: One element, overwritten with the amax of all values before any multiplier.
        transpose: Quantize the transpose of `x`, whose leading axes flatten into rows.
        per_matrix: Quantize each matrix of a G×N×K tensor by itself, as the grouped GEMM needs its
            weights. In 128×128 blocks, the scales are then G×⌈N/128⌉×⌈K/128⌉.

    Raises:
        ValueError: An argument breaks a rule.
        RuntimeError: The GPU is older than Ampere, or CUDA failed.
    """
    given, rule = (multiplier, scale, amax), (power_of_two, margin, max_amax, max_multiplier)
    if multiplier is not None or scale is not None or margin:
        _check_scaling(given, rule)
    args = (*describe(x), dtype, granularity, transpose, *given, *rule)
    if per_matrix:
        _check_stack(x, (*given, amax_out))
        codes, scales = zip(*[_QUANTIZE.new(one, *args[1:]) for one in args[0]], strict=True)
        return torch.stack(codes), torch.stack(scales)
    residual_out = x.residual_out if isinstance(x, RmsNorm) else None
    if amax_out is None and residual_out is None:
        return _QUANTIZE.new(*args)
    check_tensor("quantize", "x", args[0])
    result = new_quantized(*args)
    _QUANTIZE.into(*result, amax_out, residual_out, *args)
    return result


def quantize_both(
    x: Source,
    dtype: torch.dtype = torch.float8_e4m3fn,
    granularity: Granularity = "tensor",
    *,
    power_of_two: bool = False,
) -> tuple[Quantized, Quantized]:
    """Quantizes `x` and its transpose together. `granularity` describes each in its own shape."""
    codes, scales, *transposed = _QUANTIZE_BOTH.new(*describe(x), dtype, granularity, power_of_two)
    return (codes, scales), (transposed[0], transposed[1])


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    granularity: Granularity,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`code * scale` in f32, rounded to `dtype`, which is f32, f16 or bf16."""
    return _DEQUANTIZE.new(codes, scales, granularity, dtype)


def count_codes(codes: torch.Tensor) -> torch.Tensor:
    """Two int64: the codes that are ±0, which shows underflow, and those that are ±largest."""
    return _COUNT_CODES.new(codes)


def fake_quantize(
    x: torch.Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    granularity: Granularity = "tensor",
    *,
    power_of_two: bool = False,
) -> torch.Tensor:
    """Quantizes, then dequantizes to the dtype of `x`. The gradient passes through unchanged."""
    check_tensor("fake_quantize", "x", x)
    return apply(_StraightThrough, x, dtype, granularity, power_of_two)


class _StraightThrough(torch.autograd.Function):
    op = "fake_quantize"

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dtype: torch.dtype, granularity: Granularity, power_of_two: bool
    ) -> torch.Tensor:
        return _FAKE_QUANTIZE.new(x.contiguous(), dtype, granularity, power_of_two)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return gradient, None, None, None


def _round_trip(
    out: torch.Tensor,
    x: torch.Tensor,
    dtype: torch.dtype,
    granularity: Granularity,
    power_of_two: bool,
) -> None:
    codes, scales = quantize(x.detach(), dtype, granularity, power_of_two=power_of_two)
    _native.dequantize(out, codes, scales, granularity, out.dtype)
    # A value near the largest of its dtype may round up past it. Under an exact scale the excess
    # is an ulp of f32, which the narrower dtypes round away.
    if power_of_two or out.dtype == torch.float32:
        largest = torch.finfo(out.dtype).max
        out.clamp_(-largest, largest)


def _check_scaling(
    given: Sequence[torch.Tensor | None], rule: tuple[bool, int, float | None, float | None]
) -> None:
    choices = ["multiplier", "scale", "amax"]
    names = [name for name, tensor in zip(choices, given, strict=True) if tensor is not None]
    if len(names) > 1:
        raise ValueError(f"quantize: give at most one of {choices}, but {names} are given")
    if names and names != ["amax"] and rule != (False, 0, None, None):
        raise ValueError(
            f"quantize: `{names[0]}` is used as given, with no rounding, margin or cap"
        )
    if not 0 <= rule[1] <= 64:
        raise ValueError(f"quantize: `margin` must be from 0 to 64, but it is {rule[1]}")


def _check_stack(x: Source, others: Sequence[torch.Tensor | None]) -> None:
    if not isinstance(x, torch.Tensor) or x.dim() != 3 or x.shape[0] == 0:
        found = list(x.shape) if isinstance(x, torch.Tensor) else f"a {type(x).__name__}"
        raise ValueError(
            f"quantize: with `per_matrix`, `x` must be G×N×K with G ≥ 1, but it is {found}"
        )
    if any(tensor is not None for tensor in others):
        raise ValueError(
            "quantize: `per_matrix` takes no `multiplier`, `scale`, `amax` or `amax_out`; call it "
            "for each matrix instead"
        )


def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _new_scales(op: str, x: torch.Tensor, shape: Sequence[int], granularity: str) -> torch.Tensor:
    """For values of `shape`. As in the library, a scalar counts as a vector of one."""
    *leading, cols = shape or (1,)
    if granularity == "tensor":
        sizes = [1] * len(shape)
    elif granularity == "row":
        sizes = [*leading, 1]
    elif granularity == "column":
        sizes = [1, *shape[1:]]
    elif granularity == "1x128":
        sizes = [*leading, _blocks(cols)]
    elif granularity == "128x1":
        sizes = [_blocks(math.prod(leading)), cols]
    elif granularity == "128x128":
        sizes = [_blocks(math.prod(leading)), _blocks(cols)]
    else:
        raise ValueError(
            f'{op}: `granularity` must be one of {get_args(Granularity)}, but it is "{granularity}"'
        )
    return empty(x, sizes, torch.float32)


def new_quantized(
    x: torch.Tensor,
    kind: str,
    first: torch.Tensor | None,
    second: torch.Tensor | None,
    eps: float,
    dtype: torch.dtype,
    granularity: str,
    transpose: bool,
    *_: Any,
) -> Quantized:
    shape: Sequence[int] = x.shape
    if kind == "gather" and first is not None:
        shape = (*first.shape, *shape[-1:])
    if transpose:
        shape = (math.prod(shape[-1:]), math.prod(shape[:-1]))
    return empty(x, shape, dtype), _new_scales("quantize", x, shape, granularity)


def _new_both(*args: Any) -> tuple[torch.Tensor, ...]:
    """`transpose` takes the place of the last argument."""
    sides: list[tuple[Any, ...]] = [(*args[:-1], transpose) for transpose in (False, True)]
    return tuple(tensor for side in sides for tensor in new_quantized(*side))


_CAST = Op[torch.Tensor](
    "cast",
    "Tensor x, ScalarType dtype, bool saturate",
    _native.cast,
    lambda x, dtype, _: empty(x, x.shape, dtype),
)
_AMAX = Op[torch.Tensor](
    "amax",
    "Tensor x, str granularity",
    _native.amax,
    lambda x, granularity: _new_scales("amax", x, x.shape, granularity),
    gradient="ignore",
)
_COUNT_CODES = Op[torch.Tensor](
    "count_codes",
    "Tensor codes",
    # PyTorch has little arithmetic for uint64.
    lambda out, codes: _native.count_codes(out.view(torch.uint64), codes),
    lambda codes: codes.new_empty(2, dtype=torch.int64),
    gradient="ignore",
)
_QUANTIZE = Op(
    "quantize",
    f"{SOURCE_SCHEMA}, ScalarType dtype, str granularity, bool transpose, Tensor? multiplier, "
    "Tensor? scale, Tensor? amax, bool power_of_two, int margin, float? max_amax, "
    "float? max_multiplier",
    _native.quantize,
    new_quantized,
    outputs=["codes", "scales"],
    optional_outputs=["amax_out", "residual_out"],
)
_QUANTIZE_BOTH = Op(
    "quantize_both",
    f"{SOURCE_SCHEMA}, ScalarType dtype, str granularity, bool power_of_two",
    _native.quantize_both,
    _new_both,
    outputs=["codes", "scales", "transposed_codes", "transposed_scales"],
)
_DEQUANTIZE = Op[torch.Tensor](
    "dequantize",
    "Tensor codes, Tensor scales, str granularity, ScalarType dtype",
    _native.dequantize,
    lambda codes, scales, granularity, dtype: empty(codes, codes.shape, dtype),
)
_FAKE_QUANTIZE = Op[torch.Tensor](
    "fake_quantize",
    "Tensor x, ScalarType dtype, str granularity, bool power_of_two",
    _round_trip,
    lambda x, *_: x.new_empty(x.shape),
    gradient="refuse",
)
