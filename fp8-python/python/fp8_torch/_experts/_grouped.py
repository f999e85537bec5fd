"""The grouped linear layer: joins the library's passes to autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import _native
from .._autograd import refuse_second_derivative
from .._ops import Op, apply, check_tensor, is_plain_eager, needs_gradient, output_dtype
from .._recipe import Recipe, RecipeName, as_recipe
from .._training import _kept

RECIPES = ("rowwise", "blockwise")


class WeightCodes(NamedTuple):
    """The bytes have a layout of their own for each recipe and shape, which they do not record."""

    data: Tensor
    recipe: str
    shape: tuple[int, ...]


def grouped_linear(
    input: Tensor,
    weight: Tensor,
    offs: Tensor,
    recipe: Recipe | RecipeName = "rowwise",
    *,
    codes: WeightCodes | None = None,
) -> Tensor:
    """Multiplies each group of rows by the transpose of its expert, with all three products in FP8.

    It computes `torch._grouped_mm(input, weight.mT, offs)`, for groups of any size. As there, rows
    from the last offset on are not written, in the result or in the gradient of `input`. Nothing
    synchronizes with the host.

    Args:
        input: M×K, sorted by expert. The result has its dtype, or that of autocast.
        weight: E×N×K. An expert with no rows gets a gradient of zeros.
        offs: E int32: the row at which each group ends.
        recipe: "rowwise" or "blockwise", by name or as a `Recipe`.
        codes: What `grouped_weight_codes` gave for this weight and recipe. Both passes then read
            these and not the weight. `keep_weight_codes` does the same by itself, outside a graph.
    """
    recipe = _check("grouped_linear", weight, recipe)
    check_tensor("grouped_linear", "input", input)
    if input.dim() != 2:
        raise ValueError(f"grouped_linear: `input` must be M×K, but it is {list(input.shape)}")
    if codes is not None and (codes.recipe, codes.shape) != (recipe.name, tuple(weight.shape)):
        raise ValueError(
            f"grouped_linear: `codes` must be those of {list(weight.shape)} under {recipe.name!r}, "
            f"but they are of {list(codes.shape)} under {codes.recipe!r}"
        )
    # Compiled code reuses the memory of a computed weight, so only a parameter's codes are kept.
    keep = isinstance(weight, Parameter) and weight.is_contiguous()
    data = None if codes is None else codes.data
    operands = input.contiguous(), weight.contiguous(), offs, data, keep, output_dtype(input)
    if needs_gradient(input, weight):
        return apply(_GroupedLinear, *operands, recipe)
    return _FORWARD.new(*operands, recipe.name, recipe.emulate, recipe.fast_accum, False)[0]


def grouped_weight_codes(weight: Tensor, recipe: Recipe | RecipeName = "rowwise") -> WeightCodes:
    """Quantizes a weight for both passes of `grouped_linear`, into about two bytes for each value.

    The codes give the same bits as quantizing in each pass. They are stale once the weight changes.
    """
    recipe = _check("grouped_weight_codes", weight, recipe)
    data = _CODES.new(weight.detach().contiguous(), recipe.name)
    return WeightCodes(data, recipe.name, tuple(weight.shape))


def _check(op: str, weight: Tensor, recipe: Recipe | RecipeName) -> Recipe:
    recipe = as_recipe(recipe)
    if recipe.name not in RECIPES:
        raise ValueError(f"{op}: `recipe` must be one of {RECIPES}, but it is {recipe.name!r}")
    check_tensor(op, "weight", weight)
    if weight.dim() != 3:
        raise ValueError(f"{op}: `weight` must be E×N×K, but it is {list(weight.shape)}")
    return recipe


class _GroupedLinear(torch.autograd.Function):
    op = "grouped_linear"

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        offs: Tensor,
        codes: Tensor | None,
        keep: bool,
        dtype: torch.dtype,
        recipe: Recipe,
    ) -> Tensor:
        save = weight.requires_grad and recipe.save_quantized_input
        ctx.settings, ctx.input_dtype, ctx.keep = (recipe.name, recipe.emulate), input.dtype, keep
        out, saved = _FORWARD.new(
            input, weight, offs, codes, keep, dtype, *ctx.settings, recipe.fast_accum, save
        )
        kept = saved if save else input if weight.requires_grad else None
        ctx.save_for_backward(weight, offs, codes, kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_linear")
        weight, offs, codes, kept = ctx.saved_tensors
        operands, for_input = (grad_output.contiguous(), weight, offs), ctx.needs_input_grad[0]
        grad_input = grad_weight = rest = None
        if kept is not None:
            grad_weight, rest = _GRAD_WEIGHT.new(*operands, kept, *ctx.settings, for_input)
            # The saved input goes back to the allocator before the input's gradient comes from it.
            if is_plain_eager(kept):
                del kept
                ctx.maybe_clear_saved_tensors()
        if for_input:
            grad_input = _GRAD_INPUT.new(
                *operands, rest, codes, ctx.keep, ctx.input_dtype, *ctx.settings
            )
        return grad_input, grad_weight, None, None, None, None, None


def _or_kept(codes: Tensor | None, keep: bool, weight: Tensor, recipe: str) -> Tensor | None:
    """The ops look for kept codes when they run, so that the scope also reaches compiled code."""
    if codes is not None or not (keep and _kept.is_open):
        return codes
    return _kept.kept(weight, ("experts", recipe), lambda: _CODES.new(weight, recipe))


def _forward(out: Tensor, saved: Tensor, *args: Any) -> None:
    input, weight, offs, codes, keep, _, recipe, *settings = args
    codes = _or_kept(codes, keep, weight, recipe)
    _native.grouped_forward(out, saved, input, weight, offs, codes, recipe, *settings)


def _grad_input(out: Tensor, *args: Any) -> None:
    grad_output, weight, offs, rest, codes, keep, _, recipe, emulate = args
    codes = _or_kept(codes, keep, weight, recipe)
    _native.grouped_grad_input(out, grad_output, weight, offs, rest, codes, recipe, emulate)


def _new_bytes(like: Tensor, *matrices: tuple[int, int]) -> Tensor:
    """Room for the codes and the scales of matrices of these sizes, under either recipe.

    Each 128 codes of a row have at most one f32 scale, and both parts start on a cache line.
    """
    size = sum(rows * ((cols + 127) // 128) * (128 + 4) + 2 * 128 for rows, cols in matrices)
    return like.new_empty(size, dtype=torch.uint8)


def _new_codes(weight: Tensor, recipe: str) -> Tensor:
    experts, n, k = weight.shape
    return _new_bytes(weight, (experts * n, k), (experts * k, n))


def _new_output(
    input: Tensor,
    weight: Tensor,
    offs: Tensor,
    codes: Tensor | None,
    keep: bool,
    dtype: torch.dtype,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    (m, k), (experts, n, _), save = input.shape, weight.shape, rest[-1]
    # In the transpose, each group starts at a multiple of 128, and the whole is one of 512.
    saved = _new_bytes(input, (k, m + 128 * experts + 511)) if save else _new_bytes(input)
    return input.new_empty((m, n), dtype=dtype), saved


def _new_grad_weight(grad_output: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (m, n), suspend = grad_output.shape, rest[-1]
    return torch.empty_like(weight), _new_bytes(weight, (m, n)) if suspend else _new_bytes(weight)


def _new_grad_input(
    grad_output: Tensor,
    weight: Tensor,
    offs: Tensor,
    rest: Tensor | None,
    codes: Tensor | None,
    keep: bool,
    dtype: torch.dtype,
    *_: Any,
) -> Tensor:
    return grad_output.new_empty((grad_output.shape[0], weight.shape[2]), dtype=dtype)


def _flops(rows: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * rows.shape[0] * weight.shape[1] * weight.shape[2]


_RECIPE = "str recipe, bool emulate"
_CODES = Op(
    "grouped_weight_codes", "Tensor weight, str recipe", _native.grouped_weight_codes, _new_codes
)
_FORWARD = Op(
    "grouped_forward",
    f"Tensor input, Tensor weight, Tensor offs, Tensor? codes, bool keep, ScalarType dtype, "
    f"{_RECIPE}, bool fast_accum, bool save",
    _forward,
    _new_output,
    outputs=["out", "saved"],
    gradient="refuse",
    flops=_flops,
)
_GRAD_WEIGHT = Op(
    "grouped_grad_weight",
    f"Tensor grad_output, Tensor weight, Tensor offs, Tensor input, {_RECIPE}, bool suspend",
    _native.grouped_grad_weight,
    _new_grad_weight,
    outputs=["grad_weight", "rest"],
    flops=_flops,
)
_GRAD_INPUT = Op(
    "grouped_grad_input",
    "Tensor grad_output, Tensor weight, Tensor offs, Tensor? rest, Tensor? codes, bool keep, "
    f"ScalarType dtype, {_RECIPE}",
    _grad_input,
    _new_grad_input,
    flops=_flops,
)
