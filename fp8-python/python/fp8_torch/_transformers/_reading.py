"""Routes the FP8 tensors of a checkpoint to the modules of a model.

fp8-checkpoint knows the layouts, and transformers knows the names. Its loader gets the plain
tensors, and in place of each FP8 weight an empty one, which arrives on that weight's device.
"""

import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .._conversion import is_conv1d
from .._experts._frozen import FrozenExperts
from .._experts._modules import STACKS, activation_of
from .._serving._convert import replace_, summarize
from .._serving._find import FILTERED, Filter, find_experts, find_layers
from .._serving._linear import FrozenLinear
from .._serving._weights import check_weight
from .._stored import scale_for_each_row
from ._quantizer import Fp8Config, Target, unstack_experts

Inputs: TypeAlias = tuple[Any, float | None, float | None]
"""A `FrozenLinear`'s `activations`, `input_scale` and `input_cap`."""
Load: TypeAlias = Callable[[], tuple[Tensor, Tensor, Inputs]]
"""Reads a layer's codes and scales."""


class Source(NamedTuple):
    """A tensor of the files, and the pattern by which a converter of transformers takes it."""

    key: str
    pattern: str | None


class Decoded(NamedTuple):
    """Stands for a plain tensor, which the loader reads by `[...]` when its turn comes."""

    checkpoint: Any
    stored: Any

    def __getitem__(self, _: Any) -> Any:
        return self.checkpoint.decode(self.stored.layer).view(self.stored.shape)


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(
            f"from_pretrained: `{name}` is {tuple(found)} in the checkpoint, but "
            f"{tuple(expected)} in the model; check that its config belongs to its weights"
        )


class Reader:
    def __init__(self, checkpoint: Any, skeleton: Any) -> None:
        self.checkpoint, self.skeleton = checkpoint, skeleton
        self.files, self.plain, self.quantized = checkpoint.contents()

    def plan(
        self, filter: Filter | None, may_be_sparse: bool, must_be_sparse: bool
    ) -> tuple[Fp8Config, dict[str, Any]]:
        """The modules to freeze, and the state dict for transformers to load."""
        unstack = any(".experts.0." in key for key in self.quantized)
        if unstack:
            unstack_experts(self.skeleton)
        conversions = get_model_conversion_mapping(self.skeleton)
        self.renamings = [it for it in conversions if isinstance(it, WeightRenaming)]
        self.converters = [it for it in conversions if isinstance(it, WeightConverter)]
        self.expected = self.skeleton.state_dict()
        routes = self._routes()

        layers, left = find_layers(self.skeleton, filter or (lambda *_: True))
        freeze = functools.partial(_freeze_layer, may_be_sparse, must_be_sparse)
        targets, taken = [], set()
        for destination, sources in routes.items():
            for name, load in self._layers(destination, sources, layers).items():
                targets.append(
                    Target(name, (f"{name}.weight",), functools.partial(freeze, name, load))
                )
                taken.add(destination)

        stacks, left_stacks = find_experts(self.skeleton, "row", filter)
        left |= left_stacks
        for name in stacks:
            weights = tuple(f"{name}.{last}" for last in STACKS)
            parts = [self._experts(weight, routes.get(weight, [])) for weight in weights]
            if all(parts):
                fill = functools.partial(self._freeze_experts, name, parts)
                targets.append(Target(name, weights, fill))
                taken.update(weights)

        state = self._plain_tensors()
        for name in (weight for target in targets for weight in target.weights):
            state[name] = torch.empty((0,) * self.expected[name].dim())
        decoded = {}
        for destination in routes.keys() - taken:
            for key, _ in routes[destination]:
                state[key] = Decoded(self.checkpoint, self.quantized[key])
            name = destination.rpartition(".")[0]
            if destination in self.expected and left.get(name) != FILTERED:
                decoded[name] = left.get(name, "no frozen module takes it")
        if decoded:
            report = " ".join(summarize(dict(sorted(decoded.items()))))
            warnings.warn(f"from_pretrained: some FP8 weights are decoded. {report}", stacklevel=4)
        return Fp8Config(targets, unstack), state

    def _plain_tensors(self) -> dict[str, Any]:
        files, plain = [safe_open(path, "pt") for path in self.files], set(self.plain)
        return {key: file.get_slice(key) for file in files for key in plain & set(file.keys())}

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix = self.skeleton.base_model_prefix
        found = rename_source_key(key, self.renamings, self.converters, prefix, self.expected)
        return (key, None) if found[0] not in self.expected and key in self.expected else found

    def _routes(self) -> dict[str, list[Source]]:
        """The FP8 tensors, by the first parameter that each is loaded into."""
        routes = defaultdict(list)
        for key in sorted(self.quantized, key=dot_natural_key):
            destination, pattern = self._rename(key)
            routes[destination].append(Source(key, pattern))
        return routes

    def _converter(self, source: Source) -> Any:
        return next(it for it in self.converters if source.pattern in it.source_patterns)

    def _layers(
        self, destination: str, sources: list[Source], layers: dict[str, nn.Module]
    ) -> dict[str, Load]:
        """The layers that the sources fill, or none if they must be decoded."""
        name, stored = destination.removesuffix(".weight"), self.quantized[sources[0].key]
        if name not in layers or is_conv1d(layers[name]) != stored.transposed:
            return {}
        if sources[0].pattern is None:
            check_shape(destination, stored.shape, self.expected[destination].shape)
            return {name: functools.partial(self.checkpoint.load_layer, stored.layer)}
        if not stored.moves_rows or len(sources) < len(self._converter(sources[0]).source_patterns):
            return {}
        shapes = [torch.empty(self.quantized[key].shape, device="meta") for key, _ in sources]
        outputs = self._convert(destination, sources, shapes)
        if not all(output.removesuffix(".weight") in layers for output in outputs):
            return {}
        for output, tensor in outputs.items():
            check_shape(output, tensor.shape, self.expected[output].shape)
        load = functools.partial(self._load_rows, destination, sources)
        return {it.removesuffix(".weight"): functools.partial(load, it) for it in outputs}

    def _convert(
        self, destination: str, sources: list[Source], tensors: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Splits, joins or permutes tensors as the loader would the sources."""
        converter = copy.deepcopy(self._converter(sources[0]))
        for (key, pattern), tensor in zip(sources, tensors, strict=True):
            converter.add_tensor(destination, key, pattern, tensor)
        outputs = converter.convert(destination, self.skeleton, self.skeleton.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in outputs.items()}

    def _load_rows(
        self, destination: str, sources: list[Source], output: str
    ) -> tuple[Tensor, Tensor, Inputs]:
        parts = [self.checkpoint.load_layer(self.quantized[key].layer) for key, _ in sources]
        codes = self._convert(destination, sources, [codes for codes, *_ in parts])[output]
        rows = [scale_for_each_row(codes, scales) for codes, scales, _ in parts]
        scales = self._convert(destination, sources, rows)[output]
        inputs = max((inputs for *_, inputs in parts), key=lambda inputs: inputs[1] or 0)
        return codes, scales, inputs if scales.shape[1] == 1 else ("1x128", None, None)

    def _experts(self, destination: str, sources: list[Source]) -> list[list[str]]:
        """The layers that make up a stack: of each part, such as the gates, one for each expert or
        one for all. There are none if the stack must be decoded."""
        if not sources or not all(self.quantized[key].is_expert for key, _ in sources):
            return []
        if len((stack := self.quantized[sources[0].key]).shape) == 3:
            return [[stack.layer]]
        parts = [
            [self.quantized[key].layer for key, own in sources if own == pattern]
            for pattern in self._converter(sources[0]).source_patterns
        ]
        counts, count = [len(part) for part in parts], len(self.expected[destination])
        if all(found == count for found in counts):
            return parts
        if any(self._rename(key)[0] == destination for key in self.plain):
            return []
        raise ValueError(
            f"from_pretrained: `{destination}` has {count} experts in the model, but its parts "
            f"have {counts} in the checkpoint; check that its config belongs to its weights"
        )

    def _freeze_experts(
        self, name: str, parts: list[list[list[str]]], model: nn.Module, weights: list[Tensor]
    ) -> None:
        tensors = []
        for last, own, weight in zip(STACKS, parts, weights, strict=True):
            codes, scales = self.checkpoint.load_projection(own)
            check_shape(f"{name}.{last}", codes.shape, self.expected[f"{name}.{last}"].shape)
            tensors += [codes.to(weight.device), scales.to(weight.device)]
        activation: Any = activation_of(model.get_submodule(name))
        replace_(model, name, FrozenExperts(*tensors, activation=activation))


def _freeze_layer(
    may_be_sparse: bool,
    must_be_sparse: bool,
    name: str,
    load: Load,
    model: nn.Module,
    weights: list[Tensor],
) -> None:
    codes, scales, (activations, input_scale, input_cap) = load()
    device, subject = weights[0].device, f"from_pretrained: the weight of layer {name!r}"
    is_sparse = must_be_sparse or (
        may_be_sparse
        and activations in ("row", "tensor")
        and codes.dtype == torch.float8_e4m3fn
        and _has_pattern(codes[:1])
        and _has_pattern(codes)
    )
    if must_be_sparse:
        check_weight(subject, codes, sparse=True)
        activations = activations or "row"
    layer: Any = model.get_submodule(name)
    try:
        frozen = FrozenLinear(
            codes.to(device),
            scales.to(device),
            layer.bias,
            activations=activations,
            input_scale=None
            if input_scale is None
            else scales.new_tensor([input_scale]).to(device),
            input_cap=input_cap,
            sparse=is_sparse,
            compute_dtype=layer.weight.dtype,
        )
    except ValueError as error:
        raise ValueError(f"from_pretrained: layer {name!r}: {error}") from None
    replace_(model, name, frozen)


def _has_pattern(codes: Tensor) -> bool:
    try:
        check_weight("", codes, sparse=True)
    except ValueError:
        return False
    return True
