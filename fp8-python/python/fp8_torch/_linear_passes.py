"""Joins the library's forward and backward passes to autograd. Each is one op."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _native
from ._ops import Op, apply, check_tensor, needs_gradient
from ._recipe import Recipe


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    check_tensor("Float8Linear", "input", input)
    dtype, device = input.dtype, "cuda" if input.is_cuda else "cpu"
    # Quantizing reads any dtype, so autocast needs no casts of its own.
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    operands = input.contiguous(), weight.contiguous(), bias, dtype
    if needs_gradient(input, weight, bias):
        return apply(_Linear, *operands, recipe)
    return _FORWARD.new(*operands, recipe.name, recipe.emulate, "nothing", recipe.fast_accum)[0]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        recipe: Recipe,
    ) -> Tensor:
        needs_input = weight.requires_grad
        shrinks = recipe.name != "rowwise_with_gw_hp" or dtype.itemsize < input.dtype.itemsize
        packs_input = needs_input and shrinks and recipe.save_quantized_input
        ctx.settings = recipe.name, recipe.emulate, "input" if packs_input else "amax"
        ctx.dtypes = [
            tensor.dtype if tensor is not None and tensor.requires_grad else None
            for tensor in (input, weight, bias)
        ]
        out, saved = _FORWARD.new(input, weight, bias, dtype, *ctx.settings, recipe.fast_accum)
        ctx.save_for_backward(weight, input if needs_input and not packs_input else None, saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = grad_output.contiguous(), *ctx.saved_tensors
        gradients = _BACKWARD.new(*tensors, *ctx.dtypes, *ctx.settings)
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return *(None if dtype is None else gradient for gradient, dtype in pairs), None, None


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _saved_size(input: Tensor, dtype: torch.dtype, recipe: str, keep: str) -> int:
    """What the library's `Forward::saved_size` gives, for sizes that may be symbols.

    It is two amaxes, then the input or its transposed codes and their scales. Each part starts on
    a cache line. The pass refuses any other size.
    """
    if keep == "nothing":
        return 0
    parts = [4, 4]
    if keep == "input":
        rows, cols = math.prod(input.shape[:-1]), math.prod(input.shape[-1:])
        if recipe == "rowwise_with_gw_hp":
            row_bytes = cols * dtype.itemsize
            parts.append(rows * (row_bytes if dtype == torch.float32 else _round_up(row_bytes, 16)))
        else:
            groups = (rows + 127) // 128
            scales = {"tensorwise": 1, "rowwise": cols}.get(recipe, cols * groups)
            parts += [cols * _round_up(rows, 16), 4 * scales]
    return sum(_round_up(part, 128) for part in parts)


def _new_output(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
    emulate: bool,
    keep: str,
    fast_accum: bool,
) -> tuple[Tensor, Tensor]:
    return (
        input.new_empty((*input.shape[:-1], *weight.shape[:1]), dtype=dtype),
        input.new_empty(_saved_size(input, dtype, recipe, keep), dtype=torch.uint8),
    )


def _new_gradients(
    grad_output: Tensor, weight: Tensor, input: Tensor | None, saved: Tensor, *dtypes: Any
) -> tuple[Tensor, ...]:
    """A gradient with no dtype is not wanted, and is empty."""
    shapes = (*grad_output.shape[:-1], *weight.shape[1:]), weight.shape, weight.shape[:1]
    return tuple(
        grad_output.new_empty(0 if dtype is None else shape, dtype=dtype)
        for shape, dtype in zip(shapes, dtypes[:3], strict=True)
    )


_SETTINGS_SCHEMA = "str recipe, bool emulate, str keep"
_FORWARD = Op(
    "linear_forward",
    f"Tensor input, Tensor weight, Tensor? bias, ScalarType dtype, {_SETTINGS_SCHEMA}, "
    "bool fast_accum",
    _native.linear_forward,
    _new_output,
    outputs=["out", "saved"],
)
_BACKWARD = Op(
    "linear_backward",
    "Tensor grad_output, Tensor weight, Tensor? input, Tensor saved, ScalarType? input_dtype, "
    f"ScalarType? weight_dtype, ScalarType? bias_dtype, {_SETTINGS_SCHEMA}",
    _native.linear_backward,
    _new_gradients,
    outputs=["grad_input", "grad_weight", "grad_bias"],
)
