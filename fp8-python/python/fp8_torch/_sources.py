"""What `quantize` can read besides a tensor. A norm or an activation is fused with the cast."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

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


@dataclass(frozen=True, eq=False)
class Gather:
    """`x[indices]`, such as tokens in the order of their experts.

    `indices` is int32, and counts the flattened rows of `x`. One out of range gives zeros.
    """

    x: torch.Tensor
    indices: torch.Tensor


Source: TypeAlias = torch.Tensor | LayerNorm | RmsNorm | SiluMul | Scaled | Gather

SOURCE_SCHEMA = "Tensor x, str kind, Tensor? first, Tensor? second, float eps"


def describe(
    source: Source,
) -> tuple[torch.Tensor, str, torch.Tensor | None, torch.Tensor | None, float]:
    """The arguments of `SOURCE_SCHEMA`. The kind of FP8 codes is their granularity."""
    if isinstance(source, torch.Tensor):
        return source, "plain", None, None, 0.0
    if isinstance(source, LayerNorm):
        return source.x, "layer_norm", source.weight, source.bias, source.eps
    if isinstance(source, RmsNorm):
        return source.x, "rms_norm", source.weight, source.residual, source.eps
    if isinstance(source, SiluMul):
        return source.x, "silu_mul", source.up, None, 0.0
    if isinstance(source, Scaled):
        return source.codes, source.granularity, source.scales, None, 0.0
    if isinstance(source, Gather):
        return source.x, "gather", source.indices, None, 0.0
    raise TypeError(
        f"quantize: `x` must be a tensor or a source to fuse, but it is a {type(source).__name__}"
    )
