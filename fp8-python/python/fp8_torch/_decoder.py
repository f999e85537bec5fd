"""What the fused decoder layers of transformers share, for serving and for training.

The modules keep their places and their names. A fused step runs only while nothing could observe
the modules that it skips, so hooks, adapters and patches see the layer as transformers wrote it.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

FAMILIES = ("Llama", "Mistral", "Mixtral", "SmolLM3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
"""Those whose decoder layers compute just what Llama's do."""

QKV = ("q_proj", "k_proj", "v_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
_CHILDREN = frozenset(["input_layernorm", "self_attn", "post_attention_layernorm", "mlp"])
_PACKAGES = ("torch", "transformers", "kernels")
"""Those that define or decorate a `forward` in transformers."""


class Projected(NamedTuple):
    """Stands in for the input of attention, which reads its shape and passes it to q, k and v.

    Each of those returns the output at its `_position`.
    """

    shape: torch.Size
    outputs: Sequence[Tensor]


class FusedDecoderLayer(nn.Module):
    """Comes before a decoder layer's own class. A subclass supplies the two fused steps."""

    _bases: ClassVar[tuple[type, type]]
    """That subclass, and the layer's own class."""
    _kinds: ClassVar[dict[str, Any]]
    """The family's own classes. Any other may compute something else."""
    _forwards: ClassVar[tuple[tuple[Any, Any], ...]]
    """Each of those with transformers' `forward`, which another library may replace at any time."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or _has_global_hooks() or self._is_patched():
            return super().forward(hidden_states, *args, **kwargs)
        kwargs.setdefault("attention_mask", None)
        children: Any = self._modules
        attention, norm = children["self_attn"], children["input_layernorm"]
        # A plain forward hook, as transformers records attention with, sees no keyword arguments.
        is_known = is_bare(attention, self._kinds["Attention"], plain_hooks=True)
        qkv = parts_of(attention, QKV)
        if is_known and [getattr(part, "_position", None) for part in qkv] == [0, 1, 2]:
            projected = self._project(hidden_states, norm, qkv)
        else:
            projected = norm(hidden_states)
        attended, _ = attention(hidden_states=projected, **kwargs)

        mlp, norm = children["mlp"], children["post_attention_layernorm"]
        if (
            is_bare(mlp, self._kinds.get("MLP"))
            and is_bare(norm, self._kinds["RMSNorm"])
            and is_bare(mlp.act_fn, self._kinds["SiLU"])
        ):
            result = self._add_mlp(attended, hidden_states, norm, parts_of(mlp, MLP))
            if result is not None:
                return result
        summed = hidden_states + attended
        return summed + mlp(norm(summed))

    def _is_patched(self) -> bool:
        return any(kind.forward is not forward for kind, forward in self._forwards)

    def _project(self, x: Tensor, norm: Any, qkv: list[Any]) -> Tensor | Projected:
        """The outputs of q, k and v for `norm(x)`, or if they cannot be fused, `norm(x)`."""
        raise NotImplementedError

    def _add_mlp(self, x: Tensor, residual: Tensor, norm: Any, mlp: list[Any]) -> Tensor | None:
        """`s + mlp(norm(s))`, where s is `x + residual`. None if the layers cannot be fused."""
        raise NotImplementedError

    def __reduce_ex__(self, _: Any) -> Any:
        return _new_fused, self._bases, self.__getstate__()  # type: ignore[no-untyped-call]


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that can be fused, or are already, by their dotted names."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if "forward" not in vars(layer) and _is_known(_own_class(layer))
    }


def fuse_layer(layer: Any, steps: Any) -> None:
    """Gives one of `decoder_layers` these steps, in place of any that it had."""
    layer.__class__ = _fused_class(steps, _own_class(layer))
    for position, part in enumerate(parts_of(layer.self_attn, QKV)):
        if isinstance(part, nn.Linear):
            vars(part)["_position"] = position


def parts_of(parent: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """The children with these names, or None for each that is missing."""
    return [parent._modules.get(name) for name in names]


def is_bare(module: Any, kind: Any, plain_hooks: bool = False) -> bool:
    """Whether it is exactly a `kind`, and nothing would miss its call."""
    return not (
        type(module) is not kind
        or module._forward_pre_hooks
        or (module._forward_hooks_with_kwargs if plain_hooks else module._forward_hooks)
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def _has_global_hooks() -> bool:
    return bool(
        modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
    )


def _own_class(layer: nn.Module) -> Any:
    kind = type(layer)
    return vars(kind).get("_bases", [kind])[-1]


def _family(kind: type) -> str:
    return kind.__name__.removesuffix("DecoderLayer")


def _is_known(kind: Any) -> bool:
    """A `forward` that reads anything but the four children is a patched one, or a later version's.

    Before version 5, transformers' layers returned tuples.
    """
    return (
        _family(kind) in FAMILIES
        and kind.__module__.startswith("transformers.")
        and int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5
        and all(_original_forward(kind, *part) for part in _kinds_of(kind).items())
        and set(inspect.unwrap(kind.forward).__code__.co_names) == _CHILDREN
    )


def _kinds_of(own: type) -> dict[str, Any]:
    """The classes of the layer and its parts, which a library such as Liger may have replaced."""
    source = sys.modules[own.__module__]
    names = {part: _family(own) + part for part in ("Attention", "RMSNorm", "MLP")}
    found = {part: getattr(source, name) for part, name in names.items() if hasattr(source, name)}
    return found | {"DecoderLayer": own, "SiLU": type(source.ACT2FN["silu"])}


def _original_forward(own: type, part: str, kind: Any) -> Any:
    """None if it is a patch. `functools.wraps` copies a function's names, but not its globals."""
    forward, name = kind.forward, part if part == "SiLU" else _family(own) + part
    package = getattr(forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    return forward if package in _PACKAGES and forward.__qualname__.startswith(name) else None


@functools.cache
def _fused_class(steps: Any, own: type) -> type:
    """It keeps the name, by which transformers and Accelerate find the layers not to split."""
    kinds = _kinds_of(own)
    forwards = tuple((kind, _original_forward(own, part, kind)) for part, kind in kinds.items())
    members = {"_bases": (steps, own), "_kinds": kinds, "_forwards": forwards}
    return type(own.__name__, (steps, own), members | {"__module__": steps.__module__})


def _new_fused(steps: type, own: type) -> Any:
    return object.__new__(_fused_class(steps, own))
