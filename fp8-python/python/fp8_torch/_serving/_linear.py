"""The linear layer for inference, whose weight is stored in FP8."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _autotune
from .._decoder import Projected
from .._ops import check_tensor
from .._quantize import BLOCK, dequantize, quantize
from .._sources import Granularity
from .._sparse import sparse_compress, sparse_prune
from .._stored import StoredModule, aligned
from ._op import SPARSE_MULTIPLE, Fields, is_plain_inference, linear, new_handle, unpack
from ._schemes import Activations, SchemeName, as_scheme
from ._weights import check_weight, dense_weight

_FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
_GRANULARITIES: dict[Activations, tuple[Granularity, ...]] = {
    "row": ("tensor", "row"),
    "tensor": ("tensor", "row"),
    "1x128": ("128x128", "1x128"),
    None: ("tensor", "row", "128x128"),
}
"""Those of a weight that go with each kind of activations."""


class FrozenLinear(StoredModule, nn.Linear):
    """A linear layer for inference. One native call quantizes its input and multiplies it.

    The output has the dtype of the input, or that of autocast. Gradients reach the input and the
    bias. `weight`, `weight_scale` and `input_scale` keep their dtypes under `.to()`, and are saved
    as compressed-tensors names them.

    Attributes:
        weight: The codes, or the bytes that a sparse layer packs them in. See `codes`.
        granularity: The weights that share a scale.
        compute_dtype: The dtype of the model around the layer, which follows `.to()`.
    """

    _stored = ("weight", "weight_scale", "input_scale")
    _position: int
    _handle: Any = None
    """What the last eager call read of the layer. It checks the tensors at each call."""

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        activations: Activations = "row",
        input_scale: Tensor | None = None,
        input_cap: float | None = None,
        sparse: bool = False,
        compute_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """
        Args:
            weight: N×K of E4M3 or E5M2, with any strides. The tensors may all be on "meta".
            weight_scale: One element or N×1, or else ⌈N/128⌉×⌈K/128⌉ or N×⌈K/128⌉ for blocks.
            bias: N values.
            activations: The values of the input that share a scale: "row" or "tensor", "1x128"
                for a weight in blocks, or `None` for a weight-only layer.
            input_scale: With "tensor", a static scale of one element.
            input_cap: With "row", a cap on each token's amax.
            sparse: Pack E4M3 codes that already have the zeros of 2:4 sparsity.

        Raises:
            ValueError: The parts do not go together.
        """
        nn.Module.__init__(self)
        check_tensor("FrozenLinear", "weight", weight)
        check_tensor("FrozenLinear", "weight_scale", weight_scale)
        _check_parts(weight, bias, activations, input_scale, input_cap, sparse)
        self.out_features, self.in_features = weight.shape
        self.activations, self.input_cap, self.sparse = activations, input_cap, sparse
        self.compute_dtype = compute_dtype
        self.weight, self.weight_scale = _frozen(weight), _frozen(weight_scale)
        self.input_scale: nn.Parameter | None
        self.register_parameter(
            "input_scale", None if input_scale is None else _frozen(input_scale)
        )
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else _frozen(bias))  # type: ignore[arg-type]
        self._repack()

    @classmethod
    def from_linear(
        cls, linear: nn.Module, scheme: SchemeName = "row", *, prune: bool = False
    ) -> "FrozenLinear":
        """A new layer from an `nn.Linear` or GPT-2's `Conv1D`, whose bias it shares.

        `scheme` and `prune` are those of `quantize_`.
        """
        granularity, activations, sparse = as_scheme("from_linear", scheme, prune)
        weight = dense_weight(linear).detach().contiguous()
        check_weight("from_linear: the weight", weight, sparse and not prune)
        if prune:
            k = weight.shape[1]
            weight = sparse_prune(functional.pad(weight, (0, -k % 4)))[:, :k]
        bias: Any = linear.bias
        codes, scales = quantize(weight, granularity=granularity)
        if granularity == "tensor":
            scales = scales.view(1)
        layer = cls(
            codes, scales, bias, activations=activations, sparse=sparse, compute_dtype=weight.dtype
        )
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if not is_plain_inference(input):
            if isinstance(input, Projected):
                return input.outputs[self._position]
            return linear(input, self._fields())
        handle = self._handle
        out: Tensor | None = handle and handle.run(self._parameters, input, _autotune.current())
        if out is None:
            out = linear(input, fields := self._fields())
            self._handle = new_handle(fields)
        return out

    def codes(self) -> Tensor:
        """The weight's N×K codes, with the zeros of a sparse one."""
        return unpack(self.weight.detach(), self.weight_scale, self.out_features, self.in_features)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The N×K weight that the codes stand for, by default in `compute_dtype`."""
        scales = self.weight_scale.detach()
        return dequantize(self.codes(), scales, self.granularity, dtype or self.compute_dtype)

    def _repack(self) -> None:
        self.granularity = self._find_granularity()
        super()._repack()
        if self.sparse and self.weight.dtype != torch.uint8 and not self.weight.is_meta:
            self.weight.data = self._pack(self.weight.data)

    def extra_repr(self) -> str:
        details = {
            "weight": f"2:4 {self.granularity}" if self.sparse else self.granularity,
            "activations": self.activations if self.input_scale is None else "static",
            **({} if self.input_cap is None else {"input_cap": self.input_cap}),
        }
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in details.items())])

    def _fields(self) -> Fields:
        return (
            self.weight,
            self.weight_scale,
            self.bias,
            self.input_scale,
            self.granularity,
            self.activations,
            self.input_cap,
            self.out_features,
            self.in_features,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["_handle"] = None
        super().__setattr__(name, value)

    def _find_granularity(self) -> Granularity:
        """As in PyTorch's GEMMs, the shape of the scales states it."""
        n, k, scales = self.out_features, self.in_features, self.weight_scale
        down, across = -(-n // BLOCK), -(-k // BLOCK)
        shapes = {"tensor": (1,), "row": (n, 1), "1x128": (n, across), "128x128": (down, across)}
        choices = _GRANULARITIES[self.activations]
        for choice in choices:
            if scales.shape == shapes[choice] or (choice == "tensor" and scales.numel() == 1):
                return choice
        raise ValueError(
            f"FrozenLinear: `weight_scale` must have a shape among {[shapes[c] for c in choices]}, "
            f"since `weight` is {(n, k)} and `activations` is {self.activations!r}, but it is "
            f"{tuple(scales.shape)}"
        )

    def _pack(self, codes: Tensor) -> Tensor:
        padding = -self.in_features % SPARSE_MULTIPLE
        if padding:
            codes = functional.pad(codes.view(torch.uint8), (0, padding)).view(codes.dtype)
        return sparse_compress(aligned(codes), self.weight_scale.detach()).packed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(self.weight_scale.new_empty(0, dtype=self.compute_dtype))
        self.compute_dtype = probe.dtype
        if self.sparse and self.weight.is_meta and not probe.is_meta:
            # `to_empty` gives arbitrary bytes, which would break the pattern.
            return super()._apply(lambda tensor: fn(tensor).zero_(), recurse)
        return super()._apply(fn, recurse)

    # The packed layout is private to one version of the library, so only codes leave the module.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.sparse and not keep_vars:
            destination[prefix + "weight"] = self.codes().contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self.sparse:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        before, codes = self.weight, state_dict.get(prefix + "weight")
        if isinstance(codes, Tensor) and codes.dtype == torch.float8_e4m3fn and codes.dim() == 2:
            try:
                check_weight(f"`{prefix}weight`", codes, sparse=True)
            except ValueError as error:
                return args[-1].append(str(error))  # type: ignore[no-any-return]
        self.weight = _frozen(self.codes())
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._repack()
        # A CUDA graph holds the old address.
        if (before.device, before.shape) == (self.weight.device, self.weight.shape):
            before.data.copy_(self.weight)
            self.weight = before

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["_handle"] = None
        if self.sparse:
            state["_parameters"] = {**self._parameters, "weight": _frozen(self.codes())}
        return state


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _check_parts(
    weight: Tensor,
    bias: Tensor | None,
    activations: Activations,
    input_scale: Tensor | None,
    input_cap: float | None,
    sparse: bool,
) -> None:
    def need(is_met: bool, name: str, rule: str, value: object) -> None:
        if not is_met:
            raise ValueError(f"FrozenLinear: `{name}` must be {rule}, but it is {value!r}")

    formats = _FORMATS[:1] if sparse else _FORMATS
    need(weight.dtype in formats, "weight", f"one of {formats}", weight.dtype)
    need(weight.dim() == 2, "weight", "a matrix of N×K", tuple(weight.shape))
    if bias is not None:
        need(bias.shape == weight.shape[:1], "bias", f"({len(weight)},)", tuple(bias.shape))
    kinds: list[Activations] = ["row", "tensor"] if sparse else list(_GRANULARITIES)
    need(activations in kinds, "activations", f"one of {kinds}", activations)
    if input_scale is not None:
        need(activations == "tensor", "activations", "'tensor' with `input_scale`", activations)
        need(input_scale.numel() == 1, "input_scale", "one element", tuple(input_scale.shape))
        value = 1.0 if input_scale.is_meta else input_scale.item()
        need(0 < value < math.inf, "input_scale", "finite and positive", value)
    if input_cap is not None:
        need(activations == "row", "activations", "'row' with `input_cap`", activations)
        need(0 < input_cap < math.inf, "input_cap", "finite and positive", input_cap)
