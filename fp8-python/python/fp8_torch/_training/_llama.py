"""Fuses the norms and the MLPs of transformers' Llama and Qwen, under their own names.

The decoder layer and the attention keep their own `forward`. A norm hands the next module something
other than its values: the attention gets q, k and v ready, and the MLP gets the norm unevaluated.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from .._linear import Float8Linear, Projected, is_distributed
from .._sources import RmsNorm
from ._fused import Float8GatedMLP, can_fuse, fused, is_watched, values_of

FAMILIES = "Llama", "Mistral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"


class FusedRMSNorm(nn.Module):
    """transformers initializes a module as a norm if its name contains "RMSNorm"."""

    weight: nn.Parameter
    variance_epsilon: float
    reader: tuple[Any]
    """The module that reads the output. In a tuple, it is not registered as a child."""

    def forward(self, hidden_states: Tensor) -> Tensor | RmsNorm | Projected:
        (reader,), norm = self.reader, RmsNorm(hidden_states, self.weight, self.variance_epsilon)
        if is_watched(self) or is_watched(reader) or is_distributed(self.weight):
            return values_of(norm)
        if isinstance(reader, Float8GatedMLP):
            return norm
        layers = reader.q_proj, reader.k_proj, reader.v_proj
        if not can_fuse(layers):
            return values_of(norm)
        return Projected(hidden_states.shape, layers, fused(norm, layers, is_gated=False))

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}"


def _is_stock(module: nn.Module, kind: str) -> bool:
    cls = type(module)
    is_known = cls.__name__ in [family + kind for family in FAMILIES]
    return is_known and cls.__module__.startswith("transformers.")


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _is_stock(module, "DecoderLayer")]


def fuse_layer(layer: Any) -> None:
    """Leaves out any part that is not the stock one, and an MLP that does not use SiLU."""
    pairs = []
    if _is_stock(layer.self_attn, "Attention"):
        pairs.append((layer.input_layernorm, layer.self_attn))
        if type(output := layer.self_attn.o_proj) is Float8Linear:
            # A fused attention kernel saves its output anyway, so a copy in FP8 would only add.
            output.recipe = dataclasses.replace(output.recipe, save_quantized_input=False)
    if _is_stock(layer.mlp, "MLP") and type(layer.mlp.act_fn).__name__.startswith("SiLU"):
        layer.mlp.__class__ = Float8GatedMLP
        pairs.append((layer.post_attention_layernorm, layer.mlp))
    for norm, reader in pairs:
        if _is_stock(norm, "RMSNorm"):
            norm.__class__ = FusedRMSNorm
            norm.reader = (reader,)
