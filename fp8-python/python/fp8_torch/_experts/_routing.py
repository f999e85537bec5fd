"""Sorts tokens by expert, and moves them to their rows and back, with gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._autograd import refuse_second_derivative
from .._ops import Op, apply
from .._rows import combine_rows


class Routing(NamedTuple):
    """Each choice of an expert has one row, and each expert's rows lie together. All are int32.

    Attributes:
        offs: The row at which each expert's rows end.
        rows: In the shape of the choices: the row of each, or −1 if it was dropped.
        tokens: The token of each row, or −1 from the last offset on.
    """

    offs: Tensor
    rows: Tensor
    tokens: Tensor

    def dispatch(self, input: Tensor) -> Tensor:
        """Copies each token of `input` to its rows. Its gradient is summed in a fixed order."""
        return apply(_Dispatch, input.contiguous(), self.rows, self.tokens)

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's rows. Gradients reach both arguments."""
        return apply(_Combine, results.contiguous(), self.rows, weights.contiguous())


def route(top_k_index: Tensor, experts: int, first_expert: int = 0) -> Routing:
    """Sorts each token's choices by expert, on the device. The sort is stable.

    Args:
        top_k_index: int32, uint32 or int64, with the ids of a token's experts along the last axis.
        experts: How many experts this rank holds.
        first_expert: The id of the first of them. Choices of any other expert are dropped.
    """
    for name, value in ("experts", experts), ("first_expert", first_expert):
        if value < 0:
            raise ValueError(f"route: `{name}` must not be negative, but it is {value}")
    return Routing(*_ROUTE.new(top_k_index.contiguous(), experts, first_expert))


def quantize_scatter(input: Tensor, rows: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Quantizes each token once, into its `rows`: per row or in 1×128 blocks, as `scales` has."""
    _native.quantize_scatter(codes, scales, input, rows)


def _sum_rows(matrix: Tensor, indices: Tensor) -> Tensor:
    return combine_rows(matrix, indices, matrix.new_ones(indices.shape))


class _Dispatch(torch.autograd.Function):
    op = "Routing.dispatch"

    @staticmethod
    def forward(ctx: Any, input: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = input.shape
        return _sum_rows(input, tokens[:, None])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative(_Dispatch.op)
        (rows,) = ctx.saved_tensors
        return _sum_rows(grad_output.contiguous(), rows).view(ctx.shape), None, None


class _Combine(torch.autograd.Function):
    op = "Routing.combine"

    @staticmethod
    def forward(ctx: Any, results: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(results, rows, weights)
        return combine_rows(results, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, Tensor]:
        refuse_second_derivative(_Combine.op)
        grad_results, grad_weights = _COMBINE_BACKWARD.new(
            grad_output.contiguous(), *ctx.saved_tensors
        )
        return grad_results, None, grad_weights


def _new_routing(top_k_index: Tensor, experts: int, first_expert: int) -> tuple[Tensor, ...]:
    shapes = (experts,), top_k_index.shape, (top_k_index.numel(),)
    return tuple(top_k_index.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _new_gradients(_: Tensor, rows: Tensor, __: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(rows), torch.empty_like(weights)


_ROUTE = Op(
    "route",
    "Tensor top_k_index, SymInt experts, SymInt first_expert",
    _native.route,
    _new_routing,
    outputs=["offs", "rows", "tokens"],
    gradient="ignore",
)
_COMBINE_BACKWARD = Op(
    "combine_rows_backward",
    "Tensor grad_out, Tensor rows, Tensor indices, Tensor weights",
    _native.combine_rows_backward,
    _new_gradients,
    outputs=["grad_rows", "grad_weights"],
)
