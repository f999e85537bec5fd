"""The ops of frozen layers: one layer with its gradient, and three that are fused."""

import itertools
import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from .. import _autotune, _native
from .._autograd import refuse_transforms
from .._ops import (
    Op,
    autocast_is_on,
    check_tensor,
    empty,
    is_plain_eager,
    needs_gradient,
    output_dtype,
)
from .._quantize import dequantize
from .._sources import Granularity
from .._sparse import SparseWeight, sparse_decompress
from .._stored import ROW_ALIGNMENT, aligned

SPARSE_MULTIPLE = 32
"""The K of a packed weight is a multiple of this."""

Fields: TypeAlias = tuple[
    Tensor, Tensor, Tensor | None, Tensor | None, Granularity, str | None, float | None, int, int
]
"""A layer, as the ops take it. A weight of uint8 is packed."""

_FIELDS = (
    "Tensor weight",
    "Tensor weight_scale",
    "Tensor? bias",
    "Tensor? input_scale",
    "str granularity",
    "str? activations",
    "float? input_cap",
    "int n",
    "int k",
)


def unpack(weight: Tensor, scales: Tensor, n: int, k: int) -> Tensor:
    """The N×K codes of a weight, which may be packed."""
    if weight.dtype != torch.uint8:
        return weight
    shape = (n, k + -k % SPARSE_MULTIPLE)
    return sparse_decompress(SparseWeight(weight, scales, shape, torch.float8_e4m3fn))[:, :k]


def linear(input: Tensor, fields: Fields) -> Tensor:
    """The layer's output, in the dtype of autocast or else of the input."""
    if is_plain_eager(input, fields[0]) and not needs_gradient(input, *fields[:4]):
        return _compute(input, output_dtype(input), *fields)
    check_tensor("FrozenLinear", "input", input)
    if not is_dynamo_compiling():
        refuse_transforms("FrozenLinear", (input, *fields))
    result: Tensor = _OP(input, output_dtype(input), *fields)
    return result


def is_plain_inference(input: Tensor) -> bool:
    """Whether a call needs nothing of PyTorch's but memory, so that a handle can make it."""
    return is_plain_eager(input) and not (torch.is_grad_enabled() or autocast_is_on())


def new_handle(fields: Fields) -> Any:
    """For a layer that `linear` has just run. There is none if that had to copy an operand."""
    weight, k = fields[0], fields[-1]
    is_ready = is_plain_eager(*(it for it in fields[:4] if it is not None)) and not (
        _needs_padded_input(weight, k) or _needs_padded_weight(weight, k)
    )
    return _native.FrozenHandle(fields) if is_ready else None


def can_fuse(layers: list[Fields], input: Tensor, *others: Tensor | None) -> bool:
    """Whether `fused` serves these tensors. It has no gradient, and keeps the input's dtype."""
    if torch.is_grad_enabled() and needs_gradient(input, *others, *itertools.chain(*layers)):
        return False
    return output_dtype(input) == input.dtype


def fused(
    layers: list[Fields],
    input: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
) -> Tensor:
    """The results of three layers side by side, for the input or for its RMSNorm.

    With a `residual` they are the gate, the up and the down projection of an MLP, and the result is
    `s + mlp(norm(s))`, where s is `input + residual`.
    """
    return _FUSED.new(input, norm_weight, eps, residual, *layers[0], *layers[1], *layers[2])


def _allocate(input: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
    shape, (n, k) = input.shape, fields[-2:]
    if not shape or shape[-1] != k:
        raise ValueError(f"FrozenLinear: `input` must have {k} columns, but it is {tuple(shape)}")
    return empty(input, (*shape[:-1], n), dtype)


def _needs_padded_input(weight: Tensor, k: int) -> bool:
    return k % SPARSE_MULTIPLE > 0 and weight.dtype == torch.uint8


def _needs_padded_weight(weight: Tensor, k: int) -> bool:
    """An exported program that was moved or saved has lost the padding of its rows."""
    return k % ROW_ALIGNMENT > 0 and weight.dim() == 2 and weight.stride(0) % ROW_ALIGNMENT > 0


def _compute(input: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
    out = _allocate(input, dtype, *fields)
    weight, *rest, k = fields
    if _needs_padded_input(weight, k):
        input = torch.nn.functional.pad(input, (0, -k % SPARSE_MULTIPLE))
        fields = (weight, *rest, input.shape[-1])
    elif _needs_padded_weight(weight, k):
        fields = (aligned(weight), *rest, k)
    _native.frozen_forward(out, input, [fields], _autotune.current())
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, weight, scales, _, _, ctx.granularity, _, _, *ctx.sizes = inputs
    ctx.save_for_backward(weight, scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """As if the input were not quantized, so that adapters and prompts train on a frozen model."""
    for_input, _, for_weight, for_scales, for_bias, *others = ctx.needs_input_grad
    if for_weight or for_scales or any(others):
        raise RuntimeError(
            "FrozenLinear: a weight or a scale requires a gradient, but they are frozen; call "
            "`requires_grad_(False)` on them, or train with `Float8Linear`"
        )
    weight, scales = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if for_input:
        codes = unpack(weight, scales, *ctx.sizes)
        gradients[0] = gradient @ dequantize(codes, scales, ctx.granularity, gradient.dtype)
    if for_bias:
        gradients[4] = torch.atleast_2d(gradient).flatten(0, -2).sum(0, dtype=torch.float32)
    return tuple(gradients)


def _split(fields: tuple[Any, ...]) -> list[Any]:
    count = len(_FIELDS)
    return [fields[:count], fields[count:-count], fields[-count:]]


def _allocate_fused(input: Tensor, _: Any, __: Any, residual: Any, *fields: Any) -> Tensor:
    first, second, third = _split(fields)
    n = third[-2] if residual is not None else first[-2] + second[-2] + third[-2]
    return empty(input, (*input.shape[:-1], n), input.dtype)


def _write_fused(
    out: Tensor, input: Tensor, norm_weight: Any, eps: float, residual: Any, *fields: Any
) -> None:
    norm = None if norm_weight is None else (norm_weight, eps)
    _native.frozen_forward(out, input, _split(fields), _autotune.current(), norm, residual)


def _flops(input: Tensor, layers: list[Any]) -> int:
    return 2 * math.prod(input.shape[:-1]) * sum(n * k for *_, n, k in layers)


def _schema(suffix: object = "") -> str:
    return ", ".join(f"{field}{suffix}" for field in _FIELDS)


_OP = torch.library.custom_op(
    "fp8::frozen_linear",
    _compute,
    mutates_args=(),
    schema=f"(Tensor input, ScalarType dtype, {_schema()}) -> Tensor",
)
_OP.register_fake(_allocate)
_OP.register_autograd(_backward, setup_context=_save)
register_flop_formula(torch.ops.fp8.frozen_linear, get_raw=True)(
    lambda input, _, *fields, out_val: _flops(input, [fields])
)

_FUSED = Op(
    "frozen_fused",
    f"Tensor input, Tensor? norm_weight, float eps, Tensor? residual, "
    f"{_schema(0)}, {_schema(1)}, {_schema(2)}",
    _write_fused,
    _allocate_fused,
    gradient="refuse",
    flops=lambda input, _weight, _eps, _residual, *fields: _flops(input, _split(fields)),
)
