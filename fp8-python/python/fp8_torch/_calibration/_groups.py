"""Layers that share an input: what they gather from it, and how they become frozen layers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._experts._frozen import FrozenExperts
from .._experts._modules import ACTIVATIONS, STACKS
from .._quantize import dequantize
from .._serving._linear import FrozenLinear
from .._serving._schemes import SCHEMES, SchemeName
from .._serving._weights import dense_weight
from ._solver import LARGEST, Moments, Solution, solve

UNREACHED = "no token reached it"
SINGULAR = "its inputs' moments are singular"
TIED = "its weight is tied to another layer's"


@dataclass(frozen=True)
class Plan:
    """How one layer is to be converted."""

    name: str
    scheme: SchemeName
    compensate: bool
    static: bool
    is_tied: bool


class Converted(NamedTuple):
    frozen: nn.Module
    unrounded: Callable[..., Tensor] | None = None
    """Computes what `frozen` stands for, if that is not what the original layer computes."""
    fallback: str = ""
    """Why the layer did not get what its plan asked for, and what it got."""


class LinearGroup:
    """Linear layers that get the very same tensor, such as q, k and v, and so share its moments."""

    def __init__(self, plans: Mapping[nn.Module, Plan]) -> None:
        self.plans, self.leader = plans, next(iter(plans))
        self.amax: float | None = None
        self.moments: Moments | None = None
        self.needs_original = any(plan.compensate for plan in plans.values())

    def observe(self, arguments: Sequence[Tensor], original: Sequence[Tensor] | None) -> None:
        """Takes one call's tokens, and if they are known, the same ones in the original model."""
        device = dense_weight(self.leader).device
        x = arguments[0].to(device)
        self.amax = max(self.amax or 0, float(x.abs().max()))
        if self.needs_original:
            x = _in_fours(x)
            self.moments = self.moments or Moments(x.shape[1], device)
            self.moments.add(x, _in_fours(original[0].to(device)) if original else None)

    def convert(self) -> dict[nn.Module, Converted]:
        solutions: dict[nn.Module, Solution] = {}
        for scheme in {plan.scheme for plan in self.plans.values()}:
            layers = [
                layer
                for layer, plan in self.plans.items()
                if plan.scheme == scheme and plan.compensate and not plan.is_tied
            ]
            if layers and self.moments:
                weights = [_in_fours(dense_weight(layer)) for layer in layers]
                granularity, _, sparse = SCHEMES[scheme]
                found = solve(weights, self.moments, granularity, sparse)
                solutions.update(zip(layers, found, strict=False))
        self.moments = None
        return {layer: self._freeze(layer, solutions.get(layer)) for layer in self.plans}

    def _freeze(self, layer: nn.Module, solution: Solution | None) -> Converted:
        plan, weight, fallbacks = self.plans[layer], dense_weight(layer), []
        granularity, activations, sparse = SCHEMES[plan.scheme]
        bias: Any = layer.bias
        unrounded = input_scale = None
        if solution:
            codes, target = (it[:, : weight.shape[1]] for it in (solution.codes, solution.target))
            scales = solution.scales.view(1) if granularity == "tensor" else solution.scales

            def unrounded(input: Tensor) -> Tensor:
                with torch.autocast(target.device.type, enabled=False):
                    offset = None if bias is None else bias.float()
                    return functional.linear(input.to(target), target, offset)

        else:
            plain = FrozenLinear.from_linear(layer, plan.scheme, prune=sparse)
            codes, scales = plain.codes(), plain.weight_scale
            if plan.compensate:
                cause = TIED if plan.is_tied else UNREACHED if self.amax is None else SINGULAR
                fallbacks.append(
                    f"{'pruned by magnitude' if sparse else 'rounded plainly'}: {cause}"
                )
        if plan.static and self.amax:
            activations, input_scale = "tensor", scales.new_full([1], self.amax / LARGEST)
        elif plan.static:
            cause = UNREACHED if self.amax is None else "its inputs were all zero"
            fallbacks.append(f"dynamic activations: {cause}")
        frozen = FrozenLinear(
            codes,
            scales,
            bias,
            activations=activations,
            input_scale=input_scale,
            sparse=sparse,
            compute_dtype=weight.dtype,
        )
        return Converted(frozen, unrounded, "; ".join(fallbacks))


class ExpertGroup:
    """A stack of experts. Their moments together could be far larger than their weights, so it
    keeps the tokens in the host's memory, and fits one expert at a time."""

    needs_original = False

    def __init__(self, stack: nn.Module, plan: Plan) -> None:
        self.leader, self.plan = stack, plan
        self.calls: list[tuple[Tensor, Tensor]] = []

    def observe(self, arguments: Sequence[Tensor], original: Sequence[Tensor] | None) -> None:
        if self.plan.compensate:
            self.calls.append((arguments[0].cpu(), arguments[1].cpu()))

    def convert(self) -> dict[nn.Module, Converted]:
        frozen = FrozenExperts.from_float(self.leader, self.plan.scheme)
        causes = defaultdict(list)
        for expert in range(len(frozen.down_proj)) if self.plan.compensate else []:
            if cause := self._fit(frozen, expert):
                causes[cause].append(expert)
        self.calls.clear()
        fallbacks = [f"experts {ids} rounded plainly: {cause}" for cause, ids in causes.items()]
        if self.plan.static:
            fallbacks.append("dynamic activations: experts have no static scales")
        return {self.leader: Converted(frozen, None, "; ".join(fallbacks))}

    def _fit(self, frozen: FrozenExperts, expert: int) -> str | None:
        """Overwrites one expert's codes and scales, or says why it cannot."""
        weights = [self.leader.get_parameter(name)[expert] for name in STACKS]
        routed = [tokens[(ids == expert).any(1)] for tokens, ids in self.calls]
        if not any(map(len, routed)):
            return UNREACHED
        granularity = SCHEMES[self.plan.scheme].weight
        solutions: list[Solution] = []
        x = torch.cat(routed).to(weights[0].device)
        for weight in weights:
            if solutions:
                gate_up = dequantize(solutions[0].codes, solutions[0].scales, granularity, x.dtype)
                gate, up = functional.linear(x, gate_up).chunk(2, 1)
                x = ACTIVATIONS[frozen.activation](gate) * up
            moments = Moments(x.shape[1], x.device)
            moments.add(x, None)
            if not (found := solve([weight], moments, granularity, sparse=False)):
                return SINGULAR
            solutions += found
        for name, (codes, scales, _) in zip(STACKS, solutions, strict=True):
            frozen.get_buffer(name)[expert] = codes
            frozen.get_buffer(f"{name}_scale")[expert] = scales
        return None


Group: TypeAlias = LinearGroup | ExpertGroup


def _in_fours(matrix: Tensor) -> Tensor:
    """Pads the rows with zeros to whole groups of a 2:4 pattern."""
    padding = -matrix.shape[1] % 4
    return functional.pad(matrix, (0, padding)) if padding else matrix
