"""Decoder layers that quantize each shared input once, with the norms and SiLU fused."""

import dataclasses
from typing import Any

from torch import Tensor

from .._decoder import FusedDecoderLayer, Projected, fuse_layer, is_bare
from .._linear import Float8Linear, is_distributed
from .._sources import RmsNorm
from ._fused import can_fuse, fused


def fuse_for_training(layer: Any) -> None:
    fuse_layer(layer, _TrainingLayer)
    if type(output := getattr(layer.self_attn, "o_proj", None)) is Float8Linear:
        # A fused attention kernel saves its output anyway, so a copy in FP8 would only add.
        output.recipe = dataclasses.replace(output.recipe, save_quantized_input=False)


class _TrainingLayer(FusedDecoderLayer):
    def _project(self, x: Tensor, norm: Any, qkv: list[Any]) -> Any:
        if not (is_bare(norm, self._kinds["RMSNorm"]) and _can_fuse(norm, qkv)):
            return norm(x)
        normed = RmsNorm(x, norm.weight, norm.variance_epsilon)
        return Projected(x.shape, fused(normed, qkv, is_gated=False))

    def _add_mlp(self, x: Tensor, residual: Tensor, norm: Any, mlp: list[Any]) -> Tensor | None:
        if not _can_fuse(norm, mlp):
            return None
        summed = residual + x
        normed = RmsNorm(summed, norm.weight, norm.variance_epsilon)
        return summed + fused(normed, mlp, is_gated=True)[0]


def _can_fuse(norm: Any, layers: list[Any]) -> bool:
    return can_fuse(layers) and not is_distributed(norm.weight)
