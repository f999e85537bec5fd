"""Casts and quantization."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch

from . import _native
from ._raw import RawStream, RawTensor, current_stream, raw, raw_optional
from ._sources import Granularity, Source, describe

Quantized: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""Codes and their f32 scales: `real = code * scale`."""

RawRule: TypeAlias = tuple[bool, int, float | None, float | None]
"""power_of_two, margin, max_amax, max_multiplier"""

RawOutput: TypeAlias = tuple[RawTensor, RawTensor, str, RawRule, RawTensor | None]
"""Codes, scales, their granularity, a rule, and a given tensor whose name tells what it is."""

_DEFAULT_RULE: RawRule = (False, 0, None, None)


def cast(x: torch.Tensor, dtype: torch.dtype, *, saturate: bool = True) -> torch.Tensor:
    """Converts f32, f16 or bf16 to FP8 or back, with no scale.

    Unlike `Tensor.to`, it clamps values beyond the format's range, unless `saturate` is False.
    """
    described = raw("x", x)
    out = x.new_empty(x.shape, dtype=dtype)
    _native.cast(current_stream(described), described, raw("dtype", out), saturate)
    return out


def amax(x: torch.Tensor, granularity: Granularity = "tensor") -> torch.Tensor:
    """The largest magnitude of each block, in f32 and shaped like the scales.

    Ranks can all-reduce it with MAX, then pass it to `quantize` as `amax`.
    """
    described = raw("x", x)
    stream = current_stream(described)
    out = _new_scales("amax", stream, x, x.shape, granularity)
    _with_workspace(x, partial(_native.amax, stream, described, granularity, raw("out", out)))
    return out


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
) -> Quantized:
    """Returns FP8 codes and f32 scales, which keep the axes of `x`: per row, M×K has M×1.

    By default each block's multiplier is `largest / max(amax, 1e-12)`, and its scale the inverse.

        codes, scales = quantize(RmsNorm(x, weight), granularity="row")

    Args:
        x: A tensor of f32, f16 or bf16, or a `LayerNorm`, `RmsNorm`, `SiluMul` or `Scaled`.
        dtype: Any FP8 dtype.
        granularity: The blocks of the result. Norms and SiLU take "tensor", "row" and "1x128".
        multiplier: One f32 for each block, to multiply by.
        scale: One f32 for each block, to divide by.
        amax: One f32 for each block, to use in place of the block's own amax.
        power_of_two: Round each multiplier down to a power of two.
        margin: Divide each multiplier by 2 to this power.
        max_amax: A cap on amax.
        max_multiplier: A cap on each multiplier.
        amax_out: One element, overwritten with the amax of all values before any multiplier.
        transpose: Quantize the transpose of `x`, whose leading axes flatten into rows.

    Raises:
        ValueError: An argument breaks a rule.
        RuntimeError: The GPU is not a Hopper, or CUDA failed.
    """
    rule = (power_of_two, margin, max_amax, max_multiplier)
    given = _choose_given(rule, multiplier=multiplier, scale=scale, amax=amax)
    return _quantize(x, dtype, granularity, rule, given, amax_out, [transpose])[0]


def quantize_both(
    x: Source,
    dtype: torch.dtype = torch.float8_e4m3fn,
    granularity: Granularity = "tensor",
    *,
    power_of_two: bool = False,
) -> tuple[Quantized, Quantized]:
    """Quantizes `x` and its transpose together. `granularity` describes each in its own shape."""
    rule = (power_of_two, *_DEFAULT_RULE[1:])
    straight, transposed = _quantize(x, dtype, granularity, rule, None, None, [False, True])
    return straight, transposed


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    granularity: Granularity,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`code * scale` in f32, rounded to `dtype`, which is f32, f16 or bf16."""
    described = raw("codes", codes)
    out = codes.new_empty(codes.shape, dtype=dtype)
    stream = current_stream(described)
    _native.dequantize(stream, described, raw("scales", scales), granularity, raw("dtype", out))
    return out


def _choose_given(rule: RawRule, **choices: torch.Tensor | None) -> RawTensor | None:
    """The one tensor that replaces dynamic scaling, if there is one."""
    names = [name for name, tensor in choices.items() if tensor is not None]
    if len(names) > 1:
        raise ValueError(f"quantize: give at most one of {list(choices)}, but {names} are given")
    if names and names != ["amax"] and rule != _DEFAULT_RULE:
        raise ValueError(
            f"quantize: `{names[0]}` is used as given, with no rounding, margin or cap"
        )
    if rule[1] < 0:
        raise ValueError(f"quantize: `margin` must not be negative, but it is {rule[1]}")
    return raw_optional(names[0], choices[names[0]]) if names else None


def _quantize(
    source: Source,
    dtype: torch.dtype,
    granularity: Granularity,
    rule: RawRule,
    given: RawTensor | None,
    amax_out: torch.Tensor | None,
    transposes: Sequence[bool],
) -> list[Quantized]:
    x, described, residual_out = describe(source)
    stream = current_stream(described[1])
    results: list[Quantized] = []
    outputs: list[RawOutput | None] = [None, None]
    for transpose in transposes:
        shape = (math.prod(x.shape[-1:]), math.prod(x.shape[:-1])) if transpose else x.shape
        codes = x.new_empty(shape, dtype=dtype)
        scales = _new_scales("quantize", stream, x, shape, granularity)
        outputs[transpose] = raw("dtype", codes), raw("scales", scales), granularity, rule, given
        results.append((codes, scales))
    extras = raw_optional("amax_out", amax_out), residual_out
    _with_workspace(x, partial(_native.quantize, stream, described, outputs, extras))
    return results


def _new_scales(
    op: str, stream: RawStream, x: torch.Tensor, shape: Sequence[int], granularity: Granularity
) -> torch.Tensor:
    return x.new_empty(_native.scales_shape(stream, op, granularity, shape), dtype=torch.float32)


def _with_workspace(x: torch.Tensor, op: Callable[[RawTensor | None], int]) -> None:
    """An op that lacks a workspace does nothing, and returns the bytes that it needs."""
    if needed := op(None):
        workspace = x.new_empty(needed, dtype=torch.uint8)
        op(raw("workspace", workspace))
