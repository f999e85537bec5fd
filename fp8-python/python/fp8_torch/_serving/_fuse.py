"""Decoder layers of transformers that fuse their projections, their norms and their SiLU.

The modules keep their places and their names. A fused step runs only while nothing could observe
the modules that it skips, so hooks, adapters and gradients see the layer as transformers wrote it.
"""

import functools
import itertools
import sys
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .._families import FAMILIES, family_of
from .._quantize import BLOCK
from ._linear import FrozenLinear
from ._op import SPARSE_MULTIPLE, can_fuse, fused

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


def fuse_(model: nn.Module) -> list[str]:
    """Fuses the decoder layers of `model` that have frozen layers, and returns their names."""
    names = []
    for name, layer in model.named_modules():
        kind: type = type(layer)
        if _family(kind):
            layer.__class__ = _fused_class(kind)
            layer.register_load_state_dict_post_hook(_join_after_load)
        if isinstance(layer, _FusedLayer):
            layer.join()
            if _frozen_parts(layer.self_attn, _QKV) or _frozen_parts(layer.mlp, _MLP):
                names.append(name)
    return names


def check_fusable(op: str, model: nn.Module) -> None:
    if not any(_family(type(it)) or isinstance(it, _FusedLayer) for it in model.modules()):
        raise ValueError(
            f"{op}: `fuse` needs the decoder layers of one of transformers' {list(FAMILIES)}, but "
            f"this {type(model).__name__} has none; leave it off"
        )


class _Projected(NamedTuple):
    """Stands in for the input of attention, which reads its shape and passes it to q, k and v."""

    shape: torch.Size
    results: tuple[Tensor, ...]


class FusedProjection(FrozenLinear):
    """One of q, k and v, whose result its decoder layer may have computed already."""

    position: int

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, _Projected):
            return input.results[self.position]
        return super().forward(input)


class _FusedLayer(nn.Module):
    """Comes before a decoder layer's own class."""

    _unfused: ClassVar[type[nn.Module]]
    _kinds: ClassVar[dict[str, Any]]
    """The family's own classes. Any other may compute something else."""

    self_attn: nn.Module
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or modules._global_forward_hooks or modules._global_forward_pre_hooks:
            return super().forward(hidden_states, *args, **kwargs)
        attended, _ = self.self_attn(hidden_states=self._attention_input(hidden_states), **kwargs)
        return self._mlp_block(attended, hidden_states)

    def _attention_input(self, x: Tensor) -> Any:
        children: Any = self._modules
        attention, norm = children["self_attn"], children["input_layernorm"]
        parts = _bare_parts(attention, _QKV, FusedProjection)
        # A plain forward hook, as transformers records attention with, sees no keyword arguments.
        if not (parts and _is_bare(attention, self._kinds["Attention"], plain_hooks=True)):
            return norm(x)
        fields = [part._fields() for part in parts]
        if _is_bare(norm, self._kinds["RMSNorm"]) and _quantize_inputs(parts):
            weight = norm.weight
            if not can_fuse(fields, x, weight):
                return norm(x)
            results = fused(fields, x, weight, norm.variance_epsilon)
        elif can_fuse(fields, x := norm(x)):
            results = fused(fields, x, None, 0.0)
        else:
            return x
        return _Projected(x.shape, results.split_with_sizes([it.out_features for it in parts], -1))

    def _mlp_block(self, attended: Tensor, residual: Tensor) -> Tensor:
        children: Any = self._modules
        mlp, norm = children["mlp"], children["post_attention_layernorm"]
        if (
            _is_bare(mlp, self._kinds["MLP"])
            and _is_bare(norm, self._kinds["RMSNorm"])
            and _is_bare(mlp.act_fn, self._kinds["SiLU"])
            and (parts := _bare_parts(mlp, _MLP, FrozenLinear))
            and _quantize_inputs(parts)
            and attended.dtype == residual.dtype
        ):
            fields, weight = [part._fields() for part in parts], norm.weight
            if can_fuse(fields, attended, weight, residual):
                return fused(fields, attended, weight, norm.variance_epsilon, residual)
        summed = residual + attended
        result: Tensor = summed + mlp(norm(summed))
        return result

    def join(self) -> None:
        """Puts the layers that share an input side by side in memory, for one GEMM to run."""
        qkv = _frozen_parts(self.self_attn, _QKV)
        for position, part in enumerate(qkv):
            part.__class__ = FusedProjection
            vars(part)["position"] = position
        _join(qkv)
        _join(_frozen_parts(self.mlp, _MLP)[:2])

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.join()
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return _new_fused, (self._unfused,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.join()


def _family(kind: type) -> str | None:
    return family_of(kind, "DecoderLayer")


@functools.cache
def _fused_class(unfused: type[nn.Module]) -> type[_FusedLayer]:
    """It keeps the name, by which transformers and Accelerate find the layers not to split."""
    source, family = sys.modules[unfused.__module__], _family(unfused)
    kinds = {
        part: getattr(source, f"{family}{part}", None) for part in ("Attention", "RMSNorm", "MLP")
    }
    kinds["SiLU"] = type(source.ACT2FN["silu"])
    members = {"_unfused": unfused, "_kinds": kinds, "__module__": __name__}
    return type(unfused.__name__, (_FusedLayer, unfused), members)


def _new_fused(unfused: type) -> _FusedLayer:
    return object.__new__(_fused_class(unfused))


def _join_after_load(layer: _FusedLayer, _: object) -> None:
    layer.join()


def _is_bare(module: nn.Module, kind: type | None, plain_hooks: bool = False) -> bool:
    """Whether it is exactly a `kind`, and nothing would miss its call."""
    return not (
        type(module) is not kind
        or module._forward_pre_hooks
        or (module._forward_hooks_with_kwargs if plain_hooks else module._forward_hooks)
        or "forward" in module.__dict__
    )


def _bare_parts(parent: nn.Module, names: tuple[str, ...], kind: type) -> list[FrozenLinear]:
    parts: list[Any] = [parent._modules.get(name) for name in names]
    for part in parts:
        if not _is_bare(part, kind) or part.in_features % SPARSE_MULTIPLE:
            return []
    return parts


def _quantize_inputs(parts: list[FrozenLinear]) -> bool:
    """A norm and an activation are fused with the quantization, which a weight-only layer lacks."""
    return None not in [part.activations for part in parts]


def _frozen_parts(parent: nn.Module, names: tuple[str, ...]) -> list[FrozenLinear]:
    parts: list[Any] = [parent._modules.get(name) for name in names]
    kinds = (FrozenLinear, FusedProjection)
    fit = all(type(part) in kinds and part.in_features % SPARSE_MULTIPLE == 0 for part in parts)
    return parts if fit else []


def _join(parts: list[FrozenLinear]) -> None:
    """Makes the parts' tensors views of one. Parts that cannot be one GEMM stay as they are."""
    if len({part.granularity for part in parts}) != 1 or parts[0].granularity == "tensor":
        return
    if parts[0].granularity == "128x128" and any(it.out_features % BLOCK for it in parts):
        return
    for name in ("weight", "weight_scale", "bias"):
        tensors = [getattr(part, name) for part in parts]
        if any(tensor is None or tensor.is_meta for tensor in tensors):
            continue
        is_alike = len({(it.device, it.dtype, it.shape[1:]) for it in tensors}) == 1
        gaps = [b.data_ptr() - a.data_ptr() - a.nbytes for a, b in itertools.pairwise(tensors)]
        if is_alike and any(gaps):
            views = torch.cat([it.data for it in tensors]).split([len(it) for it in tensors])
            for tensor, view in zip(tensors, views, strict=True):
                tensor.data = view
