"""Decoder layers that fuse their frozen projections, their norms and their SiLU."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from .._decoder import (
    MLP,
    QKV,
    FusedDecoderLayer,
    Projected,
    decoder_layers,
    fuse_layer,
    is_bare,
    parts_of,
)
from .._ops import PLAIN
from .._quantize import BLOCK
from ._linear import FrozenLinear
from ._op import SPARSE_MULTIPLE, can_fuse, fused


def fuse_for_serving(model: nn.Module) -> list[str]:
    """Fuses the decoder layers of `model` that have frozen layers, and returns their names."""
    names = []
    for name, layer in decoder_layers(model).items():
        if any(map(_are_frozen, _projections(layer))):
            if _join_layer not in layer._load_state_dict_post_hooks.values():
                layer.register_load_state_dict_post_hook(_join_layer)
            fuse_layer(layer, _ServingLayer)
            _join_layer(layer)
            names.append(name)
    return names


class _ServingLayer(FusedDecoderLayer):
    def _project(self, x: Tensor, norm: Any, qkv: list[Any]) -> Any:
        if not _are_bare(qkv):
            return norm(x)
        fields = [part._fields() for part in qkv]
        if is_bare(norm, self._kinds["RMSNorm"]):
            weight = norm.weight
            if not can_fuse(fields, x, weight):
                return norm(x)
            results = fused(fields, x, weight, norm.variance_epsilon)
        elif can_fuse(fields, x := norm(x)):
            results = fused(fields, x, None, 0.0)
        else:
            return x
        return Projected(x.shape, results.split_with_sizes([it.out_features for it in qkv], -1))

    def _add_mlp(self, x: Tensor, residual: Tensor, norm: Any, mlp: list[Any]) -> Tensor | None:
        if not (_are_bare(mlp) and x.dtype == residual.dtype):
            return None
        fields, weight = [part._fields() for part in mlp], norm.weight
        if not can_fuse(fields, x, weight, residual):
            return None
        return fused(fields, x, weight, norm.variance_epsilon, residual)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        _join_layer(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _join_layer(self)


def _projections(layer: Any) -> tuple[list[Any], list[Any]]:
    return parts_of(layer.self_attn, QKV), parts_of(layer.mlp, MLP)


def _are_frozen(parts: list[Any]) -> bool:
    return all(type(it) is FrozenLinear and it.in_features % SPARSE_MULTIPLE == 0 for it in parts)


def _are_bare(parts: list[Any]) -> bool:
    return all(is_bare(it, FrozenLinear) and it.in_features % SPARSE_MULTIPLE == 0 for it in parts)


def _join_layer(layer: nn.Module, *_: object) -> None:
    """Puts the layers that share an input side by side in memory, for one GEMM to run."""
    qkv, mlp = _projections(layer)
    for parts in filter(_are_frozen, (qkv, mlp[:2])):
        _join(parts)


def _join(parts: list[FrozenLinear]) -> None:
    """Makes the parts' tensors adjacent. Parts that cannot be one GEMM stay as they are."""
    if len({part.granularity for part in parts}) != 1 or parts[0].granularity == "tensor":
        return
    if parts[0].granularity == "128x128" and any(it.out_features % BLOCK for it in parts):
        return
    for name in ("weight", "weight_scale", "bias"):
        tensors = [getattr(part, name) for part in parts]
        if any(type(tensor) not in PLAIN or tensor.is_meta for tensor in tensors):
            continue
        is_alike = len({(it.device, it.dtype, it.shape[1:]) for it in tensors}) == 1
        gaps = [b.data_ptr() - a.data_ptr() - a.nbytes for a, b in itertools.pairwise(tensors)]
        if is_alike and any(gaps):
            _make_adjacent(tensors)


def _make_adjacent(tensors: list[Tensor]) -> None:
    """Each gets a slice of one storage, which is a storage of its own.

    Plain views would be taken for tied weights. safetensors refuses those, Accelerate saves only
    the first, and `torch.export.save` loses the others on a GPU.
    """
    storage, start = torch.cat([it.data for it in tensors]).untyped_storage(), 0
    for tensor in tensors:
        own = storage[start : (start := start + tensor.nbytes)]
        tensor.data = tensor.new_empty(0).set_(own).view(tensor.shape)
