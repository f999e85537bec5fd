"""The conversion of a model for inference."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from types import MethodType

from torch import nn

from .._conversion import disable_fast_paths, is_conv1d, list_names
from .._experts._frozen import FrozenExperts
from .._stored import StoredModule
from .._transformers import adopt
from ._decoder import fuse_for_serving
from ._find import EXPECTED, Filter, find_experts, find_layers
from ._linear import FrozenLinear
from ._schemes import SchemeName, as_scheme
from ._weights import check_layer

_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


@dataclass(frozen=True, repr=False)
class Conversion:
    """What `quantize_` did. Layers have their dotted names."""

    converted: list[str]
    left: dict[str, str]
    """The reason for each layer that was not converted."""
    fused: list[str] = field(default_factory=list)
    """The decoder layers that are fused."""

    def __repr__(self) -> str:
        fused = f", and fused {len(self.fused)} decoder layers" if self.fused else ""
        return "\n".join([f"Converted {len(self.converted)} layers{fused}.", *summarize(self.left)])


def quantize_(
    model: nn.Module,
    scheme: SchemeName = "row",
    filter: Filter | None = None,
    *,
    prune: bool = False,
    fuse: bool = True,
) -> Conversion:
    """Turns the linear layers of `model` into `FrozenLinear` in place, and reports what it did.

        print(fp8_torch.quantize_(model))

    Stacked experts become `FrozenExperts`. Each layer stays the same object, with its hooks, and
    its old weight is freed at once. Every layer is checked before any is changed. If memory runs
    out, each is still whole, and a second call finishes the job. It warns of layers that it cannot
    convert.

    Args:
        model: A module, or a lone layer. Convert it before compiling it. If it is only a part of a
            model of transformers, save the whole with `fp8_torch.save_pretrained`.
        scheme: "row" has a scale for each row of the weight and for each token, "tensor" one for
            each of the two, and "block" 128×128 and 1×128 blocks. "weight-only" leaves the input as
            it is. "sparse" is "row" for weights that have the zeros of 2:4 sparsity.
        filter: Sees each layer or stack of experts, and its dotted name, and says whether to
            convert it. By default all are converted but output heads, routers and adapters.
        prune: Under "sparse", keep the two largest of every four weights. That ruins a model which
            was not trained for it: see `calibrate`.
        fuse: In transformers' Llama and Qwen families, run q, k and v as one GEMM, and gate and up
            as another, and fuse the norms, the SiLU and the residuals. Names stay as they are. It
            changes nothing in any other model.

    Raises:
        ValueError: There is no such scheme, or a weight is not finite, has no values, or is dense
            under "sparse".
    """
    sparse = as_scheme("quantize_", scheme, prune).sparse
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: `model` must be a module, but it is a {type(model).__name__}")
    layers, left = find_layers(model, filter)
    stacks, left_stacks = find_experts(model, scheme, filter)
    for name, layer in (layers | stacks).items():
        check_layer("quantize_", name, layer, sparse and not prune)

    tied = defaultdict(list)
    for name, layer in layers.items():
        tied[id(layer.weight), is_conv1d(layer)].append(name)
    for names in tied.values():
        frozen = [FrozenLinear.from_linear(layers[name], scheme, prune=prune) for name in names]
        for name, new in zip(names, frozen, strict=True):
            new.weight, new.weight_scale = frozen[0].weight, frozen[0].weight_scale
            replace_(model, name, new)
    for name, stack in stacks.items():
        replace_(model, name, FrozenExperts.from_float(stack, scheme))
    return finish("quantize_", model, [*layers, *stacks], left | left_stacks, fuse)


def finish(
    op: str, model: nn.Module, converted: list[str], left: dict[str, str], fuse: bool
) -> Conversion:
    """The steps after the layers are converted. It warns the caller of `op`."""
    notes = summarize({name: reason for name, reason in left.items() if reason not in EXPECTED})
    if not any(isinstance(module, StoredModule) for module in model.modules()):
        notes = ["Nothing is converted.", *summarize(left)]
    adopt(model)
    fused = fuse_for_serving(model) if fuse else []
    if notes:
        warnings.warn(f"{op}: {' '.join(notes)}", stacklevel=3)
    return Conversion(converted, left, fused)


def replace_(model: nn.Module, name: str, frozen: nn.Module) -> None:
    """Makes the layer at `name` into `frozen`. It stays the same object, so its hooks are kept."""
    layer = model.get_submodule(name)
    vars(layer).pop("_handle", None)
    vars(layer).update({k: v for k, v in vars(frozen).items() if k not in _HOOKS})
    layer.__class__ = type(frozen)
    if "_old_forward" in vars(layer):
        # Accelerate wraps the `forward` of a model that is spread over devices.
        vars(layer)["_old_forward"] = MethodType(type(frozen).forward, layer)
    disable_fast_paths(model, name)


def summarize(left: dict[str, str]) -> list[str]:
    """A sentence for each reason."""
    names_by_reason = defaultdict(list)
    for name, reason in left.items():
        names_by_reason[reason].append(name)
    return [f"Left {list_names(names)}: {reason}." for reason, names in names_by_reason.items()]
