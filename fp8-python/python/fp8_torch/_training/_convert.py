"""The conversion of a model to layers that train in FP8."""

import collections
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch import nn

from .._conversion import disable_fast_paths, is_conv1d, list_names
from .._decoder import FAMILIES, decoder_layers
from .._experts._modules import is_experts, obstacle
from .._experts._training import convert_experts
from .._linear import Float8Linear, is_distributed
from .._recipe import Float8LinearConfig, Recipe, RecipeName, as_recipe, check_gathering
from ._decoder import fuse_for_training

Model = TypeVar("Model", bound=nn.Module)
Filter: TypeAlias = Callable[[nn.Linear, str], bool]

OP = "convert_to_float8_training"


def convert_to_float8_training(
    model: Model,
    recipe: Recipe | RecipeName = "tensorwise",
    filter: Filter | None = None,
    *,
    fuse: bool = False,
    fp8_all_gather: bool = False,
    config: Float8LinearConfig | None = None,
    module_filter_fn: Filter | None = None,
) -> Model:
    """Turns the linear layers of `model` into `Float8Linear` in place, and returns it.

        convert_to_float8_training(model, "rowwise", lambda layer, name: name != "lm_head")

    Each layer stays the same object, so its parameters, hooks and ties are kept. transformers'
    stacks of experts become `Float8Experts`. One warning lists the layers that the filter accepts
    and that cannot be converted, with the reasons.

    Args:
        model: A module, or a lone layer. Convert it before wrapping, sharding or compiling it.
        recipe: A `Recipe`, or the name of one.
        filter: Sees each layer and its dotted name, and says whether to convert it. For a layer
            that is no `nn.Linear`, it sees an empty one of the same sizes.
        fuse: In transformers' Llama and Qwen, quantize shared inputs once, and fuse the norms and
            SiLU with the casts. The names of the parameters stay as they are.
        fp8_all_gather: Make `fully_shard` gather the weights in FP8, under "tensorwise" or
            "blockwise". This replaces them, so make the optimizer afterwards.
        config: torchao's spelling of `recipe` and `fp8_all_gather`.
        module_filter_fn: torchao's spelling of `filter`.

    Raises:
        ValueError: An argument breaks a rule, `model` is a linear layer that has children, or a
            layer's `forward` has been replaced, as Accelerate does. Nothing is converted then.
    """
    named = None if recipe == "tensorwise" else recipe
    chosen = as_recipe(_either("recipe", named, "config", config, recipe))
    accepts = _either("filter", filter, "module_filter_fn", module_filter_fn, lambda *_: True)
    if isinstance(given := config or recipe, Float8LinearConfig):
        fp8_all_gather |= given.enable_fsdp_float8_all_gather
    if fp8_all_gather:
        check_gathering(OP, chosen.name)
    if isinstance(model, nn.Linear) and (children := [name for name, _ in model.named_children()]):
        raise ValueError(
            f"{OP}: a `model` that is itself a linear layer must have no children, but it has "
            f"{children}"
        )
    blocks = decoder_layers(model) if fuse else {}
    if fuse and not blocks:
        raise ValueError(
            f"{OP}: `fuse` needs transformers' decoder layers of {', '.join(FAMILIES)}, not yet "
            f"sharded, but the {type(model).__name__} has none; leave it off, or build the model "
            "from `Float8RmsNormLinear` and `Float8GatedMLP`"
        )

    layers: dict[str, nn.Module] = {}
    left = collections.defaultdict(list)
    for name, module in model.named_modules():
        if (linear := _as_linear(module)) is None or not accepts(linear, name):
            continue
        if reason := _obstacle(module, name):
            left[reason].append(name)
        else:
            layers[name] = module
    for name, layer in layers.items():
        if type(layer) is nn.Linear and "forward" in vars(layer):
            raise ValueError(
                f"{OP}: layer {name!r} has a `forward` of its own, which would still not use FP8; "
                "convert it before that is set, or filter it out"
            )
    gathered = _to_gather(model, layers) if fp8_all_gather else []
    if left:
        lines = [f"\n  {list_names(names)}: {reason}" for reason, names in left.items()]
        warnings.warn(f"{OP}: some layers stay as they were:{''.join(lines)}", stacklevel=2)

    for name, layer in layers.items():
        disable_fast_paths(model, name)
        if isinstance(layer, nn.Linear):
            layer.__class__ = Float8Linear
            vars(layer)["recipe"] = chosen
        else:
            convert_experts(layer, chosen)
    for block in blocks.values():
        fuse_for_training(block)
    if gathered:
        from ._fsdp import gather_in_fp8

        gather_in_fp8(gathered)
    return model


def _either(name: str, ours: Any, alias: str, theirs: Any, default: Any) -> Any:
    if ours is not None and theirs is not None:
        raise ValueError(f"{OP}: `{alias}` is another spelling of `{name}`, so give only one")
    return next(value for value in (ours, theirs, default) if value is not None)


def _as_linear(module: Any) -> nn.Linear | None:
    """What the filter sees of a module that has a large product, or None for any other."""
    if isinstance(module, nn.Linear):
        return module
    if is_conv1d(module):
        k, n = module.weight.shape
    elif isinstance(module, nn.MultiheadAttention):
        k, n = module.embed_dim, 3 * module.embed_dim
    elif is_experts(module):
        _, n, k = next(w.shape for w in module.parameters(recurse=False) if w.dim() == 3)
    else:
        return None
    return nn.Linear(k, n, device="meta")


def _obstacle(module: nn.Module, name: str) -> str | None:
    """Why a layer must be left as it is, if it must."""
    kind = type(module).__name__
    if kind.startswith("FSDP"):
        return "`fully_shard` has changed its class; convert before sharding"
    if is_experts(module):
        return obstacle(module)
    if isinstance(
        module, nn.MultiheadAttention | nn.modules.linear.NonDynamicallyQuantizableLinear
    ):
        return "`nn.MultiheadAttention` reads its weights without calling a layer"
    if not isinstance(module, nn.Linear):
        return f"`{kind}` stores its weight transposed; replace it with an `nn.Linear` first"
    if type(module) not in (nn.Linear, Float8Linear):
        return (
            f"`{kind}` is a subclass of `nn.Linear`, and may compute something else; if it does "
            "not, replace it with `Float8Linear.from_linear(layer)`"
        )
    if {"lora_A", "lora_B"} & set(name.split(".")):
        return "a LoRA adapter is too narrow to gain from FP8"
    return None


def _to_gather(model: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Module]:
    """Experts are gathered as they are, and so is a tied weight, which another module reads."""
    layers = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    owned = (weight for module in model.modules() for weight in module.parameters(recurse=False))
    owners = collections.Counter(map(id, owned))
    for name, layer in layers.items():
        if is_distributed(layer.weight):
            raise ValueError(
                f"{OP}: `fp8_all_gather` needs whole weights, but that of layer {name!r} is a "
                "DTensor; convert before `parallelize_module` and `fully_shard`"
            )
    return [layer for layer in layers.values() if owners[id(layer.weight)] == 1]
