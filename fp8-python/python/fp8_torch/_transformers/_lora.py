"""PEFT's LoRA on a `FrozenLinear`.

PEFT's own layer trains on it. This one also merges, by quantizing the sum again.
"""

import functools
import math
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from .._quantize import amax, dequantize
from .._serving._linear import FrozenLinear

_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The ways to start an adapter that neither read nor change the base weight."""


class LoraLinear(lora.Linear):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A frozen layer is N×K, even if it was a `Conv1D`.
        self.fan_in_fan_out = False
        self._unmerged: dict[str, Tensor] | None = None

    def update_layer(self, *args: Any, config: Any, **kwargs: Any) -> None:
        if config.use_dora or config.init_lora_weights not in _INITS:
            raise ValueError(
                f"LoRA: an FP8 base needs `use_dora` False and `init_lora_weights` among {_INITS}, "
                f"but they are {config.use_dora} and {config.init_lora_weights!r}"
            )
        super().update_layer(*args, config=config, **kwargs)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base: FrozenLinear = self.get_base_layer()
        if base.sparse:
            raise ValueError(
                "merge: an adapter would fill the zeros of a 2:4 sparse layer; leave it unmerged, "
                "or load the base with `sparse=False`"
            )
        before = {key: it.to("cpu", copy=True) for key, it in base.state_dict().items()}
        codes, count = base.weight, len(self.merged_adapters)
        base.weight = weight = nn.Parameter(base.dequantize(torch.float32), requires_grad=False)
        try:
            # Always safe, since FP8 would hide an infinity.
            super().merge(True, adapter_names)
        finally:
            base.weight = codes
            if len(self.merged_adapters) > count:
                _requantize(base, weight)
                self._unmerged = self._unmerged or before

    def unmerge(self) -> None:
        """Restores the very codes, which subtracting the adapter would not."""
        if self._unmerged is None:
            super().unmerge()
            return
        self.get_base_layer().load_state_dict(self._unmerged)
        self._unmerged = None
        self.merged_adapters.clear()


def _requantize(layer: FrozenLinear, weight: Tensor) -> None:
    """Stores `weight` in the layer, with stochastic rounding and a fixed seed.

    An adapter moves most weights by less than half a step of FP8, so rounding to nearest would give
    the old codes back. A scale is kept where it can be, and so the weights that do not move.
    """
    info, scales = torch.finfo(layer.weight.dtype), layer.weight_scale.data
    needed = amax(weight, layer.granularity).view_as(scales) / info.max
    scales.copy_(torch.where(needed > scales * (1 + info.eps / 2), needed, scales))
    ones = torch.ones_like(weight).to(layer.weight.dtype)
    scaled = (weight / dequantize(ones, scales, layer.granularity, torch.float32)).nan_to_num()
    step = scaled.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    generator = torch.Generator(weight.device).manual_seed(math.prod(weight.shape))
    noise = torch.rand(weight.shape, generator=generator, device=weight.device)
    rounded = ((scaled / step + noise).floor() * step).clamp(-info.max, info.max)
    layer.weight.data.copy_(rounded.to(layer.weight.dtype))


@functools.cache
def register() -> None:
    """Makes PEFT choose `LoraLinear` for frozen layers.

    PEFT registers a custom layer only on one config, which an adapter's folder does not keep. So
    this goes in front of the last of its dispatchers.
    """
    default = lora.model.dispatch_default

    def dispatch(target: nn.Module, *args: Any, **kwargs: Any) -> Any:
        base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
        return (LoraLinear if isinstance(base, FrozenLinear) else default)(target, *args, **kwargs)

    lora.model.dispatch_default = dispatch
