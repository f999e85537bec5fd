"""What `quantize` can read besides a tensor. A norm or an activation is fused with the cast."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from ._raw import RawTensor, raw, raw_optional

Granularity: TypeAlias = Literal["tensor", "row", "column", "1x128", "128x1", "128x128"]
"""The values that share a scale. A row spans the last axis, and a column the first."""


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over the last axis, in f32."""

    x: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    eps: float = 1e-5


@dataclass(frozen=True, eq=False)
class RmsNorm:
    """`s / sqrt(mean(s²) + eps) * weight` in f32, where s is `x + residual` in the dtype of x.

    `residual_out` receives s, and may be `residual` itself.
    """

    x: torch.Tensor
    weight: torch.Tensor | None = None
    eps: float = 1e-5
    residual: torch.Tensor | None = None
    residual_out: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class SiluMul:
    """`silu(x) * up`, in f32. The two may be halves of one tensor."""

    x: torch.Tensor
    up: torch.Tensor


@dataclass(frozen=True, eq=False)
class Scaled:
    """`codes * scales`, to requantize to another format or granularity."""

    codes: torch.Tensor
    scales: torch.Tensor
    granularity: Granularity


Source: TypeAlias = torch.Tensor | LayerNorm | RmsNorm | SiluMul | Scaled

RawSource: TypeAlias = tuple[str, RawTensor, RawTensor | None, RawTensor | None, float]
"""A producer's name or the input's granularity, the input, two operands, and epsilon."""


def describe(source: Source) -> tuple[torch.Tensor, RawSource, RawTensor | None]:
    """The input, the source as the native module takes it, and where a residual sum goes."""
    match source:
        case LayerNorm(x, weight, bias, eps):
            operands = raw_optional("weight", weight), raw_optional("bias", bias)
            return x, ("layer_norm", raw("x", x), *operands, eps), None
        case RmsNorm(x, weight, eps, residual, residual_out):
            added, kept = raw_optional("residual", residual), None
            if residual_out is not None:
                kept = raw("residual_out", residual_out)
                if added is not None and added[1:] == kept[1:]:
                    added, kept = None, added
            return x, ("rms_norm", raw("x", x), raw_optional("weight", weight), added, eps), kept
        case SiluMul(x, up):
            return x, ("silu_mul", raw("x", x), raw("up", up), None, 0), None
        case Scaled(codes, scales, granularity):
            return codes, (granularity, raw("codes", codes), raw("scales", scales), None, 0), None
        case _:
            return source, ("", raw("x", source), None, None, 0), None
