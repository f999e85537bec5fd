"""A weight that FSDP2 has gathered in FP8."""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_ALIASES = _aten.detach.default, _aten.alias.default, _aten.view.default, _aten.as_strided.default


class GatheredWeight(Tensor):
    """Codes and scales that stand for a parameter, so that autograd gives it a plain gradient."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def __new__(cls: Any, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> "GatheredWeight":
        weight: GatheredWeight = Tensor._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), dtype=dtype, device=codes.device
        )
        weight.codes, weight.scales = codes, scales
        return weight

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op not in _ALIASES:
            raise RuntimeError(
                f"{op}: this weight was gathered in FP8, so only its `Float8Linear` can read it; "
                "call `reshard()` on its module first, or convert without `fp8_all_gather`"
            )
        weight, *others = args
        return cls(op(weight.codes, *others, **kwargs or {}), weight.scales, weight.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> Tensor:
        return GatheredWeight(parts["codes"], parts["scales"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype})"
