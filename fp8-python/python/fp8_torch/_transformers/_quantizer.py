"""The quantizer through which transformers loads and saves frozen layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.base import (
    MODULES_TO_PATCH_FOR_QUANTIZATION as SEQUENTIAL_EXPERTS,
)
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._stored import StoredModule
from ._saving import export

METHOD = "fp8_torch"


class Target(NamedTuple):
    """A module to freeze, as soon as the loader has brought all of its weights to their device."""

    module: str
    weights: tuple[str, ...]
    """Their full names."""
    freeze: Callable[[nn.Module, list[Tensor]], None]
    """Takes the model and those weights."""


class LoadFailure(BaseException):
    """Carries an error past the loader, which would log an `Exception` and load on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Fp8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """The work of one load. Saving replaces it with a standard config."""

    def __init__(self, targets: list[Target] | None = None, unstack: bool = False) -> None:
        self.quant_method, self.unstack = METHOD, unstack
        self.targets = {name: target for target in targets or [] for name in target.weights}

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fp8Config":
        # transformers copies a model's config, and the targets hold an open checkpoint.
        return self


@register_quantizer(METHOD)
class Fp8Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    has_foreign_layers = False
    """Whether another library quantized a part of the model, which our config would not say."""

    def __init__(self, quantization_config: Fp8Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._arrived: dict[str, Tensor] = {}

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("from_pretrained: `device_map` must not put layers on 'disk'")

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self.quantization_config.unstack:
            unstack_experts(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.targets

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> int:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> "_Freeze":
        return _Freeze(self.quantization_config.targets, self._arrived)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return not self.has_foreign_layers

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        saves_only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        return None if saves_only_adapters else export(model), {}


class _Freeze(ConversionOps):  # type: ignore[misc]
    """Takes the weights of targets away from the loader."""

    def __init__(self, targets: dict[str, Target], arrived: dict[str, Tensor]) -> None:
        self.targets, self.arrived = targets, arrived

    def convert(
        self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        for name in self.targets.keys() & tensors.keys():
            value, target = tensors.pop(name), self.targets[name]
            self.arrived[name] = value[0] if isinstance(value, list) else value
            if not all(weight in self.arrived for weight in target.weights):
                continue
            try:
                target.freeze(model, [self.arrived.pop(weight) for weight in target.weights])
            except Exception as error:
                raise LoadFailure(error) from None
            missing_keys.difference_update(target.weights)
            module = model.get_submodule(target.module)
            for loaded in (module, *module.parameters(), *module.buffers()):
                loaded._is_hf_initialized = True
        return tensors


def unstack_experts(model: Any) -> None:
    """Gives each expert layers of its own, where transformers does so for compressed-tensors."""
    for name, module in list(model.named_modules()):
        patch = SEQUENTIAL_EXPERTS.get(type(module).__name__)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            with next(module.parameters()).device:
                model.set_submodule(name, patch["module_name"](model.config.get_text_config()))


def attach(model: nn.Module) -> None:
    """Makes `save_pretrained` write FP8, on each model of transformers that has frozen layers."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(
            isinstance(module, StoredModule) for module in part.modules()
        ):
            if not isinstance(other := getattr(part, "hf_quantizer", None), Fp8Quantizer):
                part.hf_quantizer = Fp8Quantizer(Fp8Config(), pre_quantized=False)
                part.hf_quantizer.has_foreign_layers = other is not None
            # Attention reads this, and would otherwise take its dtype from a layer's weight.
            part.config._is_quantized = True
            # With this set, transformers refuses `.half()` and `.float()`, which our layers take.
            part.is_quantized = False
