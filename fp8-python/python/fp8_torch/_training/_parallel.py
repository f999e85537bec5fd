"""`Float8Linear` on DTensors. Importing this loads `torch.distributed.tensor`, which is slow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._quantize import BLOCK
from .._recipe import Recipe
from ._operands import CASTS
from ._projections import project

M, N, K = range(3)


class _Strategy(NamedTuple):
    """How a layer's tensors lie along one dimension of the mesh."""

    axis: int | None
    """Which of M, N and K is sharded."""
    input: Placement
    output: Placement
    bias: Placement
    grad_input: Placement
    grad_weight: Placement
    grad_bias: Placement


def _strategy(input: Placement, weight: Placement, last: int) -> _Strategy:
    """The weight stays where it is. `last` is the last axis of the input and of the output."""
    whole, partial = Replicate(), Partial()
    if type(weight) is Shard and weight.dim == 0:
        return _Strategy(N, whole, Shard(last), weight, partial, weight, weight)
    if type(weight) is Shard:
        return _Strategy(K, Shard(last), partial, whole, Shard(last), weight, whole)
    if not weight.is_replicate():
        raise ValueError(
            f"Float8Linear: `weight` must be replicated or sharded, but it is placed as {weight}"
        )
    if type(input) is Shard and input.dim < last:
        return _Strategy(M, input, input, whole, input, partial, partial)
    return _Strategy(None, whole, whole, whole, whole, whole, whole)


def _check_blocks(weight: DTensor) -> None:
    """Goes by the whole weight's shape, so that every rank gives the same answer."""
    sizes = list(weight.shape)
    for dim, placement in enumerate(weight.placements):
        if isinstance(placement, Shard):
            size = sizes[placement.dim]
            sizes[placement.dim] = chunk = -(-size // weight.device_mesh.size(dim))
            if chunk % BLOCK and chunk < size:
                raise ValueError(
                    f"Float8Linear: `weight` is {list(weight.shape)} in shards of {chunk} along "
                    f"axis {placement.dim}, but the blockwise recipe needs a multiple of {BLOCK}; "
                    "use fewer ranks for this layer, or another recipe"
                )


def parallel_linear(input: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    for name, tensor in ("input", input), ("weight", weight), ("bias", bias):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(
                f"Float8Linear: `{name}` must be a DTensor, since another operand is one, but it "
                f"is a {type(tensor).__name__}; use `parallelize_module`, which converts them all"
            )
    assert isinstance(input, DTensor)
    assert isinstance(weight, DTensor)
    mesh, last = weight.device_mesh, input.dim() - 1
    if input.device_mesh != mesh:
        raise ValueError(
            f"Float8Linear: `input` must be on the mesh of `weight`, {mesh}, but it is on "
            f"{input.device_mesh}"
        )
    if CASTS[recipe.name].weight.granularity == "128x128":
        _check_blocks(weight)
    plan = [_strategy(x, w, last) for x, w in zip(input.placements, weight.placements, strict=True)]

    def groups(axis: int) -> str:
        dims = [dim for dim, one in enumerate(plan) if one.axis == axis and mesh.size(dim) > 1]
        return " ".join([mesh.get_group(dim).group_name for dim in dims])

    placed = input.redistribute(placements=[one.input for one in plan])
    x = placed.to_local(grad_placements=[one.grad_input for one in plan])
    w = weight.to_local(grad_placements=[one.grad_weight for one in plan])
    if isinstance(bias, DTensor):
        bias = bias.redistribute(placements=[one.bias for one in plan])
        bias = bias.to_local(grad_placements=[one.grad_bias for one in plan])
        # Of the ranks whose outputs are summed, the first adds the bias. All get its gradient.
        if any(one.axis == K and mesh.get_local_rank(dim) for dim, one in enumerate(plan)):
            bias = bias - bias.detach()
    keeps = [isinstance(weight, nn.Parameter)]
    (out,) = project(x, [(w, bias)], recipe, keeps, groups=(groups(M), groups(N), groups(K)))
    shape = *input.shape[:-1], weight.shape[0]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    placements = [one.output for one in plan]
    return DTensor.from_local(out, mesh, placements, shape=torch.Size(shape), stride=strides)
