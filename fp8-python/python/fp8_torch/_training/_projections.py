"""Joins the steps of `_operands` to autograd: linear layers on one input, or a gated MLP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import refuse_second_derivative
from .._ops import apply, needs_gradient, output_dtype
from .._quantize import Quantized
from .._recipe import Recipe
from .._sources import RmsNorm, SiluMul
from ._gathered import GatheredWeight
from ._operands import BY_WEIGHT, CASTS, multiply, quantize_as, quantize_matrix
from ._passes import check_input, unquantized_part
from ._recompute import GATED, NORMALIZED, gated_values, inverse_rms, norm_gradients, normalize

Layer = tuple[Tensor, Tensor | None]
"""A weight and its bias."""


@dataclass(frozen=True)
class _Settings:
    recipe: Recipe
    dtype: torch.dtype
    eps: float | None
    """That of the norm in front, if there is one."""
    is_gated: bool
    keeps: tuple[bool, ...]
    """Whether each weight is a parameter, whose codes may be kept."""
    trains: bool
    """Whether a weight that reads the input needs a gradient."""
    groups: tuple[str, str, str]
    """The process groups that shard M, N and K."""


class _Operand(NamedTuple):
    """X or G, in those of its forms that are needed."""

    values: Tensor | None
    codes: Quantized | None
    transposed: Quantized | None


def project(
    input: Tensor | RmsNorm,
    layers: Sequence[Layer],
    recipe: Recipe,
    keeps: Sequence[bool],
    *,
    is_gated: bool = False,
    groups: tuple[str, str, str] = ("", "", ""),
) -> tuple[Tensor, ...]:
    """The output of each layer, or with `is_gated` that of the MLP of gate, up and down."""
    x, gain, eps = (
        (input.x, input.weight, input.eps) if isinstance(input, RmsNorm) else (input, None, None)
    )
    check_input(x)
    readers = [weight for weight, _ in (layers[:2] if is_gated else layers)]
    for weight in readers:
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"Float8Linear: `input` must have {weight.shape[-1]} columns, as `weight` is "
                f"{list(weight.shape)}, but it is {list(x.shape)}"
            )
    # The copy of a strided weight is new in each call.
    keeps = tuple(keep and w.is_contiguous() for keep, (w, _) in zip(keeps, layers, strict=True))
    trains = needs_gradient(*readers)
    settings = _Settings(recipe, output_dtype(x), eps, is_gated, keeps, trains, groups)
    *leading, k = x.shape
    rows = x.reshape(math.prod(leading), k).contiguous()
    parameters = [tensor for weight, bias in layers for tensor in (weight.contiguous(), bias)]
    outputs: Any = apply(_Projections, settings, rows, gain, *parameters)
    # As in `matmul`, these are no views to autograd, or writing to one would drop FSDP's hook.
    return tuple(torch.ops.aten._unsafe_view(out, [*leading, out.shape[1]]) for out in outputs)


def _by_weight(
    settings: _Settings,
    x: Quantized | None,
    index: int,
    weight: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """X·Wᵀ. Or, given the `dtype` of a gradient, G·W, which is added to any `total`."""
    assert x is not None
    recipe, transpose = settings.recipe, dtype is not None
    factor = (weight.codes, weight.scales) if isinstance(weight, GatheredWeight) else (weight, None)
    return BY_WEIGHT(
        total,
        *(*x, *factor, bias, dtype or settings.dtype, transpose, total is not None),
        *(recipe.name, recipe.emulate, recipe.fast_accum and not transpose),
        *(settings.keeps[index], *settings.groups[1:]),
    )


def _read_gradient(
    settings: _Settings, gradient: Tensor, for_input: bool, for_weight: bool
) -> _Operand:
    casts, gradient = CASTS[settings.recipe.name], gradient.contiguous()
    sides = casts.gradient if for_input else None, casts.gradient_t if for_weight else None
    return _Operand(gradient, *quantize_matrix(gradient, *sides, *settings.groups[:2]))


def _reread_input(
    settings: _Settings, x: Tensor, inverse: Tensor | None, gain: Tensor | None
) -> _Operand:
    """X as the weight's gradient takes it, from an input that was saved as it came."""
    name, (rows, _, cols) = settings.recipe.name, settings.groups
    cast = CASTS[name].input_t
    if inverse is None:
        return _Operand(x, *quantize_matrix(x, None, cast, rows, cols))
    if cast is None:
        return _Operand(normalize(x, inverse, gain), None, None)
    return _Operand(None, None, NORMALIZED.new(x, inverse, gain, name))


def _parameter_gradients(
    settings: _Settings, g: _Operand, x: _Operand | None, layer: Layer, needs: Sequence[bool]
) -> list[Tensor | None]:
    (weight, bias), recipe = layer, settings.recipe
    for_weight = for_bias = None
    if needs[0] and x is not None:
        if g.transposed is not None and x.transposed is not None:
            for_weight = multiply(g.transposed, x.transposed, weight.dtype, recipe.emulate)
        else:
            for_weight = unquantized_part(g.values, x.values, weight, recipe)
    if needs[1] and bias is not None:
        for_bias = unquantized_part(g.values, None, bias, recipe)
    return [for_weight, for_bias]


def _through_down(
    settings: _Settings,
    gradient: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Layer,
    needs: Sequence[bool],
    for_input: bool,
) -> tuple[list[_Operand], list[Tensor | None]]:
    """G for the gate and for the up projection, and the gradients of the down projection."""
    casts = CASTS[settings.recipe.name]
    g = _read_gradient(settings, gradient, True, needs[4])
    for_hidden = _by_weight(settings, g.codes, 2, down[0], dtype=gate.dtype)
    g = _Operand(g.values, None, g.transposed)
    # The fused op leaves no unquantized gradient, which a bias would need.
    if casts.input_t is not None and needs[4] and not (needs[1] or needs[3]):
        parts = GATED.new(for_hidden, gate, up, settings.recipe.name)
        hidden = _Operand(None, None, (parts[0], parts[1]))
        operands = [
            _Operand(None, (parts[i], parts[i + 1]), (parts[i + 2], parts[i + 3])) for i in (2, 6)
        ]
    else:
        values, for_gate, for_up = gated_values(for_hidden, gate, up)
        cast = casts.input_t if needs[4] else None
        hidden = _Operand(values, *quantize_matrix(values, None, cast))
        operands = [
            _read_gradient(settings, for_gate, for_input, needs[0]),
            _read_gradient(settings, for_up, for_input, needs[2]),
        ]
    del for_hidden
    return operands, _parameter_gradients(settings, g, hidden, down, needs[4:])


class _Projections(torch.autograd.Function):
    op = "Float8Linear"

    @staticmethod
    def forward(
        ctx: Any, settings: _Settings, x: Tensor, gain: Tensor | None, *parameters: Any
    ) -> tuple[Tensor, ...]:
        recipe, (rows, _, cols) = settings.recipe, settings.groups
        casts, inverse, transposed = CASTS[recipe.name], None, None
        codes: Quantized | None
        if settings.eps is not None:
            codes = quantize_as(RmsNorm(x, gain, settings.eps), casts.input)
            if any(ctx.needs_input_grad):
                inverse = inverse_rms(x, settings.eps)
        else:
            packs = settings.trains and recipe.save_quantized_input
            sides = casts.input, casts.input_t if packs else None
            codes, transposed = quantize_matrix(x, *sides, rows, cols)
        count = 2 if settings.is_gated else len(parameters) // 2
        outputs = [
            _by_weight(settings, codes, i, *parameters[2 * i : 2 * i + 2]) for i in range(count)
        ]
        hidden: list[Tensor | None] = [None, None]
        if settings.is_gated:
            hidden = [*outputs]
            codes = quantize_as(SiluMul(*outputs), casts.input)
            outputs = [_by_weight(settings, codes, 2, *parameters[4:])]
        needs_x = inverse is not None or (settings.trains and transposed is None)
        input = x if needs_x else None, inverse, gain, *(transposed or (None, None))
        ctx.save_for_backward(*input, *hidden, *parameters)
        ctx.settings, ctx.input_dtype = settings, x.dtype
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Float8Linear")
        settings, (_, needs_x, needs_gain, *needs) = ctx.settings, ctx.needs_input_grad
        x, inverse, gain, codes, scales, gate, up, *parameters = ctx.saved_tensors
        for_input = needs_x or needs_gain
        operands: list[_Operand] = []
        for_down: list[Tensor | None] = []
        if settings.is_gated:
            down = parameters[4], parameters[5]
            operands, for_down = _through_down(
                settings, gradients[0], gate, up, down, needs, for_input
            )
        input = None
        if codes is not None:
            input = _Operand(None, None, (codes, scales))
        elif settings.trains:
            input = _reread_input(settings, x, inverse, gain)

        total, for_gain, for_layers = None, None, []
        for i in range(2 if settings.is_gated else len(gradients)):
            layer, wanted = (parameters[2 * i], parameters[2 * i + 1]), needs[2 * i : 2 * i + 2]
            if settings.is_gated:
                g = operands.pop(0)
            else:
                g = _read_gradient(settings, gradients[i], for_input, wanted[0])
            if for_input:
                total = _by_weight(settings, g.codes, i, layer[0], None, ctx.input_dtype, total)
            g = _Operand(g.values, None, g.transposed)
            for_layers += _parameter_gradients(settings, g, input, layer, wanted)
        if total is not None and inverse is not None:
            total, for_gain = norm_gradients(total, x, inverse, gain)
        for_x, for_gain = total if needs_x else None, for_gain if needs_gain else None
        return None, for_x, for_gain, *for_layers, *for_down
