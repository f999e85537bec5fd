"""A model's tensors and its config, as a standard FP8 checkpoint has them.

transformers gives the names that layers have in the files, and fp8-checkpoint the layout.
"""

import copy
import json
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from .. import _native
from .._experts._frozen import FrozenExperts
from .._experts._modules import STACKS
from .._quantize import BLOCK
from .._serving._linear import FrozenLinear
from .._sources import Granularity
from .._stored import decode, scale_for_each_row


class Layer(NamedTuple):
    """An FP8 weight, by the name of its module or by its name in the files."""

    name: str
    codes: Tensor
    scales: Tensor
    granularity: Granularity
    activations: str | None
    input_scale: float | None = None
    transposed: bool = False
    """Whether the module was a `Conv1D`, whose weight is saved as K×N."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def decode(self, dtype: torch.dtype) -> Tensor:
        weight = decode(self.codes, self.scales, dtype)
        return weight.T if self.transposed else weight


def export(model: Any) -> dict[str, Tensor]:
    """The tensors to write. It also puts their quantization into the model's config."""
    weights = _frozen_weights(model)
    modules = {weight.name for weight in weights.values()}
    state = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if not (key.endswith("_scale") and key.rpartition(".")[0] in modules)
    }
    state.update({key: weight.codes for key, weight in weights.items()})
    state = remove_tied_weights_from_state_dict(state, model)
    weights = {key: weight for key, weight in weights.items() if key in state}
    vars(model.config).pop("quantization_config", None)
    config, decoded = model.config.to_json_string(), {}
    while True:
        files, layers, refused = _rename(model, state, weights)
        if not refused:
            plain = {key: list(it.shape) for key, it in files.items() if key not in layers}
            plan = _native.plan_checkpoint(config, [layer for layer, _ in layers.values()], plain)
            refused = {layers[f"{name}.weight"][1]: why for name, why in plan.refused.items()}
        if not refused:
            break
        decoded.update(refused)
        for key in [key for key, weight in weights.items() if weight.name in refused]:
            state[key] = weights.pop(key).decode(model.dtype)

    for (layer, _), (codes, scales, *inputs) in zip(layers.values(), plan.tensors, strict=True):
        files[codes[0]], files[scales[0]] = layer.codes, layer.scales.reshape(scales[1]).clone()
        if layer.transposed:
            files[codes[0]], files[scales[0]] = layer.codes.T, files[scales[0]].t()
        for name, shape in inputs:
            files[name] = torch.full(shape, layer.input_scale or 1, dtype=torch.float32)
    if layers:
        model.config.quantization_config = json.loads(plan.config)
    # The names are final, so `save_pretrained` must not convert them again.
    model._weight_conversions = []
    notes = plan.warnings
    if decoded:
        notes.append(
            f"{len(decoded)} modules are saved in {model.dtype}, since transformers would misread "
            f"them in FP8. For one, {next(iter(decoded.values()))}"
        )
    for note in notes:
        warnings.warn(f"save_pretrained: {note}", stacklevel=4)
    return files


def _frozen_weights(model: Any) -> dict[str, Layer]:
    """By the names of their parameters, and on the host, where they may be copied again."""
    weights = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FrozenLinear):
            if module.input_cap is not None:
                warnings.warn("save_pretrained: no standard layout keeps `input_cap`", stacklevel=5)
            weights[f"{name}.weight"] = Layer(
                name,
                module.codes().cpu(),
                module.weight_scale.detach().cpu(),
                module.granularity,
                module.activations,
                None if module.input_scale is None else float(module.input_scale),
                transposed=hasattr(module, "nf"),
            )
        elif isinstance(module, FrozenExperts):
            weights.update(_stacks(name, module))
    return weights


def _stacks(name: str, experts: FrozenExperts) -> dict[str, Layer]:
    if len(experts.down_proj) < experts.total_experts:
        raise ValueError(
            f"save_pretrained: {name!r} holds {len(experts.down_proj)} of {experts.total_experts} "
            "experts, but it must hold all; save each shard's `state_dict()`"
        )
    parts = {
        f"{name}.{last}": (
            experts.get_buffer(last).cpu(),
            experts.get_buffer(f"{last}_scale").cpu(),
        )
        for last in STACKS
    }
    # The scales of one narrow stack do not show whether they are those of blocks.
    in_rows = all(
        scales.shape[1:] in ((1, 1), (codes.shape[1], 1)) for codes, scales in parts.values()
    )
    scheme: tuple[Granularity, str] = ("row", "row") if in_rows else ("128x128", "1x128")
    return {key: Layer(name, codes, scales, *scheme) for key, (codes, scales) in parts.items()}


def _rename(
    model: Any, state: dict[str, Tensor], weights: dict[str, Layer]
) -> tuple[dict[str, Tensor], dict[str, tuple[Layer, str]], dict[str, str]]:
    """The tensors by their names in the files; each FP8 one as a layer, with the module that it
    comes from; and the modules that have no such form, with the reasons.

    The loader's conversions may split or join weights. Scales follow under their weight's own name,
    one for each row, and so does the number of the weight that each row comes from.
    """
    origins = list(weights.values())
    rows = {key: scale_for_each_row(it.codes, it.scales) for key, it in weights.items()}
    numbers = {key: torch.full((*it.shape[:-1], 1), n) for n, (key, it) in enumerate(rows.items())}
    unchanged = {id(it) for it in rows.values()}
    files, moved, numbers = (_revert(model, tensors) for tensors in (state, rows, numbers))
    layers, refused = {}, {}
    for key, number in numbers.items():
        first, *others = (origins[n] for n in number.unique().tolist())
        name, codes, scales = key.removesuffix(".weight"), files[key], moved[key]
        layer = first._replace(name=name, codes=codes)
        if id(scales) not in unchanged and codes.dim() == 2:
            # transformers 5.17 squeezes every axis of one as it splits a stack.
            layer = _with_row_scales(layer, scales.reshape(len(codes), -1))
        if codes.dtype != torch.float8_e4m3fn:
            reason = f"`{name}` is not E4M3"
        elif name == key or codes.dim() != 2:
            reason = f"`{name}` is a stack of experts"
        elif any(other[3:] != first[3:] for other in others):
            reason = f"`{name}` joins layers that are not quantized alike"
        else:
            layers[key] = (layer, first.name)
            continue
        refused.update({origin.name: reason for origin in (first, *others)})
    return files, layers, refused


def _with_row_scales(layer: Layer, scales: Tensor) -> Layer:
    """A rearranged weight keeps its 128×128 blocks only if they are still whole."""
    if layer.granularity in ("tensor", "row"):
        return layer._replace(scales=scales, granularity="row")
    blocks = scales[::BLOCK]
    if torch.equal(scale_for_each_row(layer.codes, blocks), scales):
        return layer._replace(scales=blocks, granularity="128x128")
    return layer._replace(scales=scales, granularity="1x128")


def _revert(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives tensors the names that the architecture's files usually have."""
    stand_in = copy.copy(model)
    # Otherwise it goes by the conversions of the last load, which did not see the FP8 layers.
    stand_in._weight_conversions = None
    stand_in.get_parameter = model.get_parameter_or_buffer
    return dict(revert_weight_conversion(stand_in, tensors))
