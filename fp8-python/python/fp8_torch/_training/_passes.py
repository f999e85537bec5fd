"""Joins the library's forward and backward passes to autograd. Each is one op."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _native
from .._autograd import refuse_second_derivative
from .._ops import Op, apply, check_tensor, empty, is_plain_eager, needs_gradient, output_dtype
from .._recipe import Recipe

WORTH_FREEING = 16 << 20
"""From this many bytes of saved input, the backward pass makes two calls, and frees it between."""


def check_input(input: Tensor) -> None:
    check_tensor("Float8Linear", "input", input)
    if input.is_nested or input.layout != torch.strided:
        kind = "nested" if input.is_nested else input.layout
        raise ValueError(f"Float8Linear: `input` must be a strided tensor, but it is {kind}")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    check_input(input)
    operands = input.contiguous(), weight.contiguous(), bias, output_dtype(input)
    if needs_gradient(input, weight, bias):
        return apply(_Linear, *operands, recipe)
    return _FORWARD.new(*operands, recipe.name, recipe.emulate, "nothing", recipe.fast_accum)[0]


class _Linear(torch.autograd.Function):
    op = "Float8Linear"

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
        settings = recipe.name, recipe.emulate, "input" if packs_input else "amax"
        out, saved = _FORWARD.new(input, weight, bias, dtype, *settings, recipe.fast_accum)
        ctx.save_for_backward(weight, input if needs_input and not packs_input else None, saved)
        ctx.recipe, ctx.settings = recipe, settings
        ctx.input_dtype = input.dtype if input.requires_grad else None
        ctx.parameter_dtypes = (
            weight.dtype if needs_input else None,
            bias.dtype if bias is not None and bias.requires_grad else None,
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Float8Linear")
        grad_output, (weight, input, saved) = grad_output.contiguous(), ctx.saved_tensors
        input_dtype, recipe = ctx.input_dtype, ctx.recipe
        others = *ctx.parameter_dtypes, *ctx.settings
        if input_dtype is None or not _frees_early(grad_output, weight, saved, input_dtype):
            gradients = _BACKWARD.new(grad_output, weight, input, saved, input_dtype, *others)
            return *gradients, None, None

        # The saved input goes back to the allocator before the input's gradient comes from it.
        arguments: tuple[Any, ...] = grad_output, weight, input, saved, None, *others
        gradients = _new_gradients(*arguments)
        rest = _native.linear_backward(*gradients, *arguments, True)
        del arguments, saved
        ctx.maybe_clear_saved_tensors()
        sizes = *grad_output.shape[:-1], weight.shape[1]
        grad_input = empty(grad_output, sizes, input_dtype)
        _native.linear_resume(grad_input, grad_output, weight, rest, recipe.name, recipe.emulate)
        return grad_input, *gradients[1:], None, None


def unquantized_part(
    grad_output: Tensor | None, input: Tensor | None, parameter: Tensor, recipe: Recipe
) -> Tensor | None:
    """The gradient of a bias, or given the `input`, that of a weight whose recipe has no cast."""
    assert grad_output is not None
    # With no `input`, only the height of the weight matters. Nothing was saved.
    nothing = grad_output.new_empty((grad_output.shape[1], 0))
    settings = recipe.name, recipe.emulate, "nothing"
    if input is None:
        dtypes = None, None, parameter.dtype
        return _BACKWARD.new(grad_output, nothing, None, nothing, *dtypes, *settings)[2]
    operands = grad_output, parameter, input, nothing
    return _BACKWARD.new(*operands, None, parameter.dtype, None, *settings)[1]


def _frees_early(grad_output: Tensor, weight: Tensor, saved: Tensor, dtype: torch.dtype) -> bool:
    """Whether two calls have a lower peak of memory than one.

    The first of the two needs memory for the codes of Gᵀ, but none yet for the input's gradient.
    """
    return (
        not is_compiling()
        and saved.numel() >= WORTH_FREEING
        and is_plain_eager(grad_output, weight, saved)
        and weight.shape[0] <= weight.shape[1] * dtype.itemsize
    )


def _saved_size(m: int, k: int, dtype: torch.dtype, recipe: str, keep: str) -> int:
    """The library's `Forward::saved_size`, from its layout, for sizes that may be symbols."""
    (alignment, parts), size = _native.saved_layout(recipe, keep, dtype), 0
    for transposed, (height, width), row_multiple, itemsize in parts:
        rows, cols = (k, m) if transposed else (m, k)
        rows = (rows + height - 1) // height if height else 1
        cols = (cols + width - 1) // width if width else 1
        row_bytes = (cols + row_multiple - 1) // row_multiple * row_multiple * itemsize
        size += (rows * row_bytes + alignment - 1) // alignment * alignment
    return size


_cached_saved_size = functools.lru_cache(_saved_size)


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
    *leading, k = input.shape or (1,)
    m = math.prod(leading)
    # A symbolic size has no hash.
    saved_size = _cached_saved_size if type(m) is type(k) is int else _saved_size
    return (
        empty(input, (*leading, *weight.shape[:1]), dtype),
        empty(input, (saved_size(m, k, dtype, recipe, keep),), torch.uint8),
    )


def _new_gradients(
    grad_output: Tensor,
    weight: Tensor,
    input: Tensor | None,
    saved: Tensor,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    *_: Any,
) -> tuple[Tensor | None, ...]:
    """A gradient with no dtype is not wanted. As in PyTorch's own backward ops, it is undefined."""
    sizes = tuple(weight.shape)
    input_sizes = *grad_output.shape[:-1], *sizes[1:]
    return (
        None if input_dtype is None else empty(grad_output, input_sizes, input_dtype),
        None if weight_dtype is None else empty(grad_output, sizes, weight_dtype),
        None if bias_dtype is None else empty(grad_output, sizes[:1], bias_dtype),
    )


def _count_backward(grad_output: Tensor, weight: Tensor, *others: Any) -> int:
    _, _, input_dtype, weight_dtype, *_ = others
    products = (input_dtype is not None) + (weight_dtype is not None)
    return 2 * products * grad_output.numel() * weight.shape[1]


_SETTINGS_SCHEMA = "str recipe, bool emulate, str keep"
_FORWARD = Op(
    "linear_forward",
    f"Tensor input, Tensor weight, Tensor? bias, ScalarType dtype, {_SETTINGS_SCHEMA}, "
    "bool fast_accum",
    _native.linear_forward,
    _new_output,
    outputs=["out", "saved"],
    gradient="refuse",
    flops=lambda input, weight, *_: 2 * input.numel() * weight.shape[0],
)
_BACKWARD = Op(
    "linear_backward",
    "Tensor grad_output, Tensor weight, Tensor? input, Tensor saved, ScalarType? input_dtype, "
    f"ScalarType? weight_dtype, ScalarType? bias_dtype, {_SETTINGS_SCHEMA}",
    _native.linear_backward,
    _new_gradients,
    outputs=["grad_input", "grad_weight", "grad_bias"],
    flops=_count_backward,
)
