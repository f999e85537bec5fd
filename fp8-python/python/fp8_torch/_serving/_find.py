"""Which layers of a model can be frozen, and why the others cannot."""

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import nn

from .._conversion import is_conv1d
from .._experts._modules import is_experts, obstacle
from .._linear import Float8Linear
from ._linear import FrozenLinear
from ._schemes import SCHEMES

Filter: TypeAlias = Callable[[Any, str], bool]

HEAD = "it is an output head"
ROUTER = "it is a router"
ADAPTER = "it is an adapter"
FILTERED = "the filter left it out"
FROZEN = "it is already in FP8"
EXPECTED = frozenset([HEAD, ROUTER, ADAPTER, FILTERED, FROZEN])
"""The reasons that deserve no warning."""

_HEADS = frozenset(
    ["lm_head", "embed_out", "classifier", "score", "qa_outputs", "v_head", "lm_heads", "cls"]
)
_TOP_LEVEL_HEADS = frozenset(["head", "output", "output_layer"])
_ROUTERS = frozenset(["router", "shared_expert_gate"])
_SUBCLASSES = ("FalconLinear", "SparseFloat8Linear")
"""Those with a `forward` of their own that is still a linear layer's."""
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ONLY_DESCRIBE = frozenset(["device", "shape", "size", "is_cuda", "is_meta", "ndim"])


def find_layers(
    model: nn.Module, filter: Filter | None = None
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The linear layers to freeze, and the reason for each of the others, by their dotted names.

    It reads no values and changes nothing, so the model may be on the meta device.
    """
    holders: dict[int, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)][module] = name
    heads = _output_embeddings(model)
    layers, left = {}, {}
    for name, layer in model.named_modules():
        if not (isinstance(layer, nn.Linear) or is_conv1d(layer)):
            continue
        parent = model.get_submodule(name.rpartition(".")[0]) if name else None
        if isinstance(layer, FrozenLinear):
            reason: str | None = FROZEN
        elif filter is None:
            reason = HEAD if layer in heads else _role(name, parent)
        else:
            reason = None if filter(layer, name) else FILTERED
        if reason := reason or _obstacle(layer) or _bypass(model, name):
            left[name] = reason
        else:
            layers[name] = layer
    chosen = set(layers.values())
    for name, layer in list(layers.items()):
        for holder, other in holders[id(layer.weight)].items():
            if holder not in chosen:
                left[name] = f"its weight is tied to that of {other!r}, which is not converted"
                layers.pop(name, None)
    return layers, left


def find_experts(
    model: nn.Module, scheme: str, filter: Filter | None = None
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """`find_layers`, for the modules that hold stacked experts."""
    stacks, left = {}, {}
    for name, module in model.named_modules():
        if not is_experts(module):
            continue
        if filter is not None and not filter(module, name):
            left[name] = FILTERED
        elif SCHEMES[scheme].sparse or SCHEMES[scheme].activations is None:
            left[name] = f"stacked experts have no scheme {scheme!r}; call again with 'row'"
        elif reason := obstacle(module):
            left[name] = reason
        else:
            stacks[name] = module
    return stacks, left


def _output_embeddings(model: nn.Module) -> list[Any]:
    """Those that transformers' models declare, at any depth."""
    getters = (getattr(type(module), "get_output_embeddings", None) for module in model.modules())
    pairs = zip(getters, model.modules(), strict=True)
    return [getter(module) for getter, module in pairs if getter]


def _role(name: str, parent: nn.Module | None) -> str | None:
    """Whether the name is that of a layer which FP8 harms much and speeds up little."""
    parts = name.split(".")
    if _HEADS.intersection(parts) or name in _TOP_LEVEL_HEADS:
        return HEAD
    siblings = [] if parent is None else [child for child, _ in parent.named_children()]
    has_experts = any("expert" in sibling for sibling in siblings)
    in_router = any(word in type(parent).__name__ for word in ("Router", "TopKGat", "MoEGate"))
    if _ROUTERS.intersection(parts) or in_router or (parts[-1] == "gate" and has_experts):
        return ROUTER
    if any(part.startswith("lora_") or part == "modules_to_save" for part in parts):
        return ADAPTER
    return None


def _obstacle(layer: nn.Module) -> str | None:
    kind, weight = type(layer), layer._parameters.get("weight")
    if weight is None or isinstance(weight, nn.UninitializedParameter):
        return "its weight is computed, as under a parametrization, or does not exist yet"
    if type(weight.data) is not torch.Tensor:
        return f"its weight is a {type(weight.data).__name__}, as in a sharded or quantized model"
    is_known = kind.forward in (nn.Linear.forward, Float8Linear.forward)
    if not (is_known or is_conv1d(layer) or kind.__name__ in _SUBCLASSES):
        return f"it is a {kind.__name__}, whose `forward` may compute something else"
    if "forward" in vars(layer) and "_old_forward" not in vars(layer):
        return "its `forward` has been replaced"
    if weight.dtype not in _FLOATS:
        return f"its weight is {weight.dtype}, and not f32, f16 or bf16"
    if extras := layer.state_dict(keep_vars=True).keys() - {"weight", "bias"}:
        return f"it also holds {sorted(extras)}"
    return None


def _bypass(model: nn.Module, name: str) -> str | None:
    parts = tuple(name.split("."))
    for depth in range(len(parts)):
        kind: Any = type(model.get_submodule(".".join(parts[:depth])))
        # Only the encoder layer's fast path reads its weights, and `replace_` turns that off.
        is_encoder = kind.forward is nn.TransformerEncoderLayer.forward
        if not is_encoder and parts[depth:] in _read_weights(kind):
            return f"{kind.__name__} reads its `weight`, and would find codes there"
    return None


@functools.cache
def _read_weights(kind: type[nn.Module]) -> frozenset[tuple[str, ...]]:
    """The path of each `self.a.b.weight` in `forward`, and in the methods that it names.

    Such code may cast the codes and drop their scales, which nothing could detect when it runs.
    """
    paths, pending, seen = set(), ["forward"], set()
    while pending:
        seen.add(method := pending.pop())
        for base in kind.__mro__:
            function = inspect.unwrap(vars(base).get(method))  # type: ignore[arg-type]
            if base is nn.Module or not inspect.isfunction(function):
                continue
            pending += set(function.__code__.co_names) - seen
            steps = (it for it in dis.get_instructions(function) if it.opname != "EXTENDED_ARG")
            for is_chain, run in itertools.groupby(steps, lambda it: it.opname in _ATTRIBUTE_LOADS):
                chain = [step.argval for step in run]
                if is_chain and "weight" in chain and _ONLY_DESCRIBE.isdisjoint(chain):
                    paths.add(tuple(chain[: chain.index("weight")]))
    return frozenset(paths)
