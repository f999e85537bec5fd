"""Layers that share the cast of their input, with a norm or an activation fused into it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._decoder import is_bare
from .._linear import Float8Linear, is_distributed
from .._recipe import Recipe, RecipeName
from .._sources import RmsNorm
from ._projections import project


def can_fuse(layers: Sequence[Any]) -> bool:
    """Whether these layers can run together without being called."""
    return all(
        is_bare(layer, Float8Linear)
        and layer.recipe == layers[0].recipe
        and not is_distributed(layer.weight)
        for layer in layers
    )


def fused(input: Tensor | RmsNorm, layers: Sequence[Any], is_gated: bool) -> tuple[Tensor, ...]:
    parameters = [(layer.weight, layer.bias) for layer in layers]
    keeps = [isinstance(weight, nn.Parameter) for weight, _ in parameters]
    return project(input, parameters, layers[0].recipe, keeps, is_gated=is_gated)


def _check_source(op: str, input: object) -> None:
    if not isinstance(input, Tensor | RmsNorm):
        raise TypeError(
            f"{op}: `input` must be a tensor or an `RmsNorm`, but it is a {type(input).__name__}"
        )
    if isinstance(input, RmsNorm) and not (input.residual is None and input.residual_out is None):
        raise ValueError(f"{op}: the norm takes no `residual` in training; add it to `x` first")


def shared_linear(input: Tensor | RmsNorm, *layers: nn.Module) -> tuple[Tensor, ...]:
    """Applies each `Float8Linear` to one input, which is quantized and saved only once.

        q, k, v = shared_linear(RmsNorm(x, norm.weight, norm.eps), q_proj, k_proj, v_proj)

    An `RmsNorm` is fused with the casts, and has gradients here. Layers that have hooks, DTensors,
    different recipes or another class are called one by one instead.
    """
    _check_source("shared_linear", input)
    if layers and can_fuse(layers):
        return fused(input, layers, is_gated=False)
    if isinstance(input, RmsNorm):
        input = functional.rms_norm(input.x, input.x.shape[-1:], input.weight, input.eps)
    return tuple(layer(input) for layer in layers)


class Float8RmsNormLinear(nn.Module):
    """An `nn.RMSNorm`, `norm`, fused with the `Float8Linear` that follow it, `layers`.

    With one size in `out_features` it returns a tensor. With a sequence of them, as for q, k and v,
    it returns a tuple. The backward pass recomputes the norm's output, so none is saved.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-5,
        recipe: Recipe | RecipeName = "tensorwise",
    ) -> None:
        super().__init__()
        self._is_single = isinstance(out_features, int)
        self.norm = nn.RMSNorm(in_features, eps, device=device, dtype=dtype)
        self.layers = nn.ModuleList(
            Float8Linear(in_features, size, bias, device, dtype, recipe=recipe)
            for size in ([out_features] if isinstance(out_features, int) else out_features)
        )

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, ...]:
        norm = self.norm
        if is_bare(norm, nn.RMSNorm) and norm.eps is not None:
            outputs = shared_linear(RmsNorm(input, norm.weight, norm.eps), *self.layers)
        else:
            outputs = shared_linear(norm(input), *self.layers)
        return outputs[0] if self._is_single else outputs


class Float8GatedMLP(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, with the activation fused with the casts.

    Its input is a tensor or an `RmsNorm`, as for `shared_linear`, which also says when the layers
    are called one by one. The backward pass recomputes the activation's output, so none is saved.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | RecipeName = "tensorwise",
    ) -> None:
        super().__init__()

        def layer(k: int, n: int) -> Float8Linear:
            return Float8Linear(k, n, bias, device, dtype, recipe=recipe)

        self.gate_proj = layer(hidden_size, intermediate_size)
        self.up_proj = layer(hidden_size, intermediate_size)
        self.down_proj = layer(intermediate_size, hidden_size)

    def forward(self, input: Tensor | RmsNorm) -> Tensor:
        _check_source("Float8GatedMLP", input)
        layers = self.gate_proj, self.up_proj, self.down_proj
        if can_fuse(layers):
            return fused(input, layers, is_gated=True)[0]
        gate, up = shared_linear(input, self.gate_proj, self.up_proj)
        out: Tensor = self.down_proj(functional.silu(gate) * up)
        return out
