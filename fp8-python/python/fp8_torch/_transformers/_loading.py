"""Finds a model's files, has transformers load them, and checks that they fitted."""

import copy
import functools
import itertools
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor, nn

from .. import _native
from .._experts._frozen import FrozenExperts
from .._experts._modules import STACKS
from .._serving._convert import finish, quantize_, replace_
from .._serving._find import Filter, find_experts, find_layers
from .._serving._linear import FrozenLinear
from .._serving._schemes import SchemeName, as_scheme
from .._serving._weights import check_layer
from ._quantizer import Fp8Config, LoadFailure, Target
from ._reading import Reader, check_shape

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_FILES = ("*config.json", "model*.safetensors", "model.safetensors.index.json")
_REFUSED = {
    "quantization_config": "pass a `scheme`",
    **dict.fromkeys(("distributed_config", "tp_plan", "device_mesh"), "pass a `device_map`"),
    **dict.fromkeys(
        ("gguf_file", "key_mapping", "state_dict", "variant"),
        "load the model with transformers, and call `quantize_`",
    ),
}


class Options(NamedTuple):
    scheme: SchemeName | None
    filter: Filter | None
    sparse: bool
    prune: bool
    fuse: bool


def load(name: str, model_class: Any, options: Options, kwargs: dict[str, Any]) -> Any:
    scheme = options.scheme or "row"
    as_scheme("from_pretrained", scheme, options.prune)
    for key, remedy in _REFUSED.items():
        if kwargs.get(key) is not None:
            raise ValueError(f"from_pretrained: `{key}` is not supported; {remedy}")
    hub = {key: kwargs.pop(key) for key in (*_HUB_OPTIONS, "subfolder") if key in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    may_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
    folder, checkpoint = _open(name, **hub)
    if os.path.exists(name):
        name, hub = str(folder), {}
    config = _config(name, hub, kwargs)
    skeleton = _skeleton(config, model_class, kwargs.pop("trust_remote_code", None))

    reader = checkpoint and Reader(checkpoint, skeleton)
    if reader and reader.quantized:
        if options.prune or options.scheme not in (None, "sparse"):
            warnings.warn(
                f"from_pretrained: {name!r} is already in FP8 and keeps its own scheme, so "
                "`scheme` and `prune` do nothing; to change it, run `fp8 dequantize` first",
                stacklevel=3,
            )
        work, state = reader.plan(options.filter, options.sparse, options.scheme == "sparse")
        kwargs.update(pretrained_model_name_or_path=None, state_dict=state)
        kwargs.setdefault("dtype", config.dtype or config.get_text_config().dtype or torch.bfloat16)
        if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
            settings = transformers.GenerationConfig.from_pretrained(folder)
            kwargs.setdefault("generation_config", settings)
    else:
        reader, work = None, Fp8Config(_plain_targets(skeleton, scheme, options))
        kwargs.update(pretrained_model_name_or_path=name, **hub)

    try:
        model, info = type(skeleton).from_pretrained(
            config=config,
            quantization_config=work,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **kwargs,
        )
    except LoadFailure as failure:
        raise failure.error from None
    if not may_mismatch:
        _check_shapes(model, skeleton, work, info)
    _check_names(model, info, may_gain_head=model_class is not None)
    work.targets.clear()
    model.name_or_path = model.config.name_or_path = name
    if reader:
        finish("from_pretrained", model, [], {}, options.fuse)
    else:
        quantize_(model, scheme, options.filter, prune=options.prune, fuse=options.fuse)
    return (model, info) if wants_info else model


def _open(name: str, subfolder: str = "", **hub: Any) -> tuple[Path, Any]:
    """The model's folder, and its checkpoint unless the weights are PyTorch's pickles."""
    if os.path.exists(name):
        path = Path(name, subfolder)
    elif os.path.isabs(name) or name.startswith("."):
        raise FileNotFoundError(f"from_pretrained: there is no folder {name!r}")
    else:
        patterns = [str(Path(subfolder, pattern).as_posix()) for pattern in _FILES]
        path = Path(snapshot_download(name, allow_patterns=patterns, **hub), subfolder)
    has_pickles = not os.path.exists(name) or any(path.glob("*.bin"))
    if has_pickles and not any(path.glob("*.safetensors")):
        return path, None
    checkpoint = _native.Checkpoint(path)
    if (folder := checkpoint.folder()) is None:
        raise ValueError(f"from_pretrained: {name!r} has no config; name the model's folder")
    return folder, checkpoint


def _config(name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The config without its quantization. It takes its own settings out of `kwargs`."""
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    if (config := copy.deepcopy(kwargs.pop("config", None))) is None:
        trust = kwargs.get("trust_remote_code")
        config, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **hub, **kwargs
        )
        kwargs.clear()
        kwargs.update(unused, trust_remote_code=trust)
        for key in ("name_or_path", *hub):
            kwargs.pop(key, None)
    if dtype not in (None, "auto"):
        kwargs["dtype"] = dtype
    for part in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config


def _skeleton(config: Any, model_class: Any, trust_remote_code: bool | None) -> Any:
    """The model without its weights."""
    if model_class is None:
        named = next(iter(config.architectures or []), "")
        remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
        auto = (key for key, path in remote.items() if str(path).endswith(f".{named}"))
        model_class = getattr(transformers, next(auto, named), None)
    if model_class is None:
        raise ValueError(
            f"from_pretrained: the config's `architectures` is {config.architectures}, which names "
            "no class of transformers; pass a `model_class`, such as `AutoModelForCausalLM`"
        )
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class(config)
        return model_class.from_config(config, trust_remote_code=trust_remote_code)


def _plain_targets(skeleton: Any, scheme: SchemeName, options: Options) -> list[Target]:
    """Tied weights are left for `quantize_`, since the loader ties them only at its end."""

    def freeze(name: str, keys: tuple[str, ...], model: nn.Module, weights: list[Tensor]) -> None:
        module = model.get_submodule(name)
        for key, weight in zip(keys, weights, strict=True):
            check_shape(key, weight.shape, model.get_parameter(key).shape)
            setattr(module, key.rpartition(".")[2], nn.Parameter(weight, requires_grad=False))
        check_layer("from_pretrained", name, module, scheme == "sparse" and not options.prune)
        if name in stacks:
            replace_(model, name, FrozenExperts.from_float(module, scheme))
        else:
            replace_(model, name, FrozenLinear.from_linear(module, scheme, prune=options.prune))

    layers, _ = find_layers(skeleton, options.filter)
    stacks, _ = find_experts(skeleton, scheme, options.filter)
    weights: dict[str, tuple[str, ...]] = {name: (f"{name}.weight",) for name in layers}
    weights |= {name: tuple(f"{name}.{last}" for last in STACKS) for name in stacks}
    tied = set(itertools.chain(*skeleton.all_tied_weights_keys.items()))
    return [
        Target(name, keys, functools.partial(freeze, name, keys))
        for name, keys in weights.items()
        if tied.isdisjoint(keys)
    ]


def _check_shapes(model: Any, skeleton: Any, work: Fp8Config, info: dict[str, Any]) -> None:
    for name, found, expected in sorted(info["mismatched_keys"]):
        check_shape(name, found, expected)
    # Beside a quantizer, transformers 5.17 takes a tensor of any shape.
    loaded = dict(model.named_parameters())
    for name, expected in skeleton.named_parameters():
        if name in loaded and name not in work.targets:
            check_shape(name, loaded[name].shape, expected.shape)


def _check_names(model: Any, info: dict[str, Any], may_gain_head: bool) -> None:
    """Outside its numbered blocks, a model may leave weights unused, as transformers allows."""
    in_block = re.compile(r"\.\d+\.").search
    needed = (nn.Embedding,) if may_gain_head else (nn.Embedding, nn.Linear)
    for name in sorted(info["missing_keys"]):
        module, _, last = name.rpartition(".")
        if in_block(name) or (last == "weight" and isinstance(model.get_submodule(module), needed)):
            raise ValueError(
                f"from_pretrained: the model has `{name}`, but the checkpoint does not; check that "
                "its config belongs to its weights"
            )
    for name in sorted(info["unexpected_keys"]):
        if in_block(name) and name.endswith(("weight", "_proj", "_proj.bias")):
            raise ValueError(
                f"from_pretrained: the checkpoint has `{name}`, but a {type(model).__name__} of "
                "its config does not; check that the config belongs to the weights"
            )
