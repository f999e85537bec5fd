"""Rounds and prunes a weight so that its layer's output changes as little as possible.

The pass over the columns is that of GPTQ (Frantar et al., arXiv:2210.17323), and with a 2:4 pattern
that of SparseGPT (Frantar and Alistarh, arXiv:2301.00774). For inputs X, each row `q` minimizes
`(w - q)ᵀ H (w - q)`, where the Hessian H is `XᵀX` with some damping.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._quantize import amax, dequantize, quantize
from .._sources import Granularity

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max

PANEL = 64
"""The columns whose errors reach the other columns in one matrix product. A multiple of four."""
SWEEPS = 2
"""The passes of coordinate descent that follow the first pass."""
SCALE_CANDIDATES = 16
CORRECTION_DAMPING = 4
"""How much more the correction is damped than the rounding. Most of what it fits is noise."""
LONGEST_TOKEN = 32
"""A token counts as at most this many times as long as the median. In some layers, a sequence's
first token is hundreds of times as long, and would be fitted at the others' cost."""


class Moments:
    """Sums over the tokens that reach a layer.

    Attributes:
        gram: `XᵀX`, for the inputs X that the layer gets in the converted model.
        drift: `Xᵀ(X₀ - X)`, where X₀ are the same tokens' inputs in the original model. None if
            the tokens cannot be paired, as when a router sends them elsewhere.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.tokens = 0
        self.gram = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drift: Tensor | None = torch.zeros_like(self.gram)

    def add(self, inputs: Tensor, original_inputs: Tensor | None) -> None:
        norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True, dtype=torch.float32)
        limit = LONGEST_TOKEN * norms[norms > 0].median()
        shares = (limit / norms).nan_to_num_(1).clamp_(max=1)
        x = inputs * shares
        self.tokens += len(x)
        self.gram.addmm_(x.T, x)
        if original_inputs is None or original_inputs.shape != x.shape:
            self.drift = None
        elif self.drift is not None:
            self.drift.addmm_(x.T, (original_inputs * shares).sub_(x))

    def hessian(self, damping: float = 1) -> Tensor:
        """The Gram matrix, damped by more the fewer tokens there are for each channel.

        The unit is the median channel. A language model has a few channels so large that the mean
        would drown all the others. A small share of each channel's own moment keeps those few
        positive definite in f32.
        """
        hessian, diagonal = self.gram.clone(), self.gram.diagonal()
        share = damping * (2 * len(diagonal) / self.tokens + 1e-3)
        hessian.diagonal().add_(share * diagonal[diagonal > 0].median() + 1e-3 * diagonal)
        return hessian


class Solution(NamedTuple):
    codes: Tensor
    scales: Tensor
    target: Tensor
    """The f32 weight that the codes stand for: the original, after its correction."""


def solve(
    weights: Sequence[Tensor], moments: Moments, granularity: Granularity, sparse: bool
) -> list[Solution]:
    """Quantizes N×K weights that share their inputs, such as q, k and v.

    There are no solutions if the moments are singular even when damped, or overflow f32.
    """
    try:
        with torch.autocast(moments.gram.device.type, enabled=False):
            return _solve(weights, moments, granularity, sparse)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return []


def _solve(
    weights: Sequence[Tensor], moments: Moments, granularity: Granularity, sparse: bool
) -> list[Solution]:
    sizes = [len(weight) for weight in weights]
    target = _corrected(torch.cat(list(weights)).float(), moments)
    hessian = moments.hessian()
    order = _column_order(hessian.diagonal(), 4 if sparse else 1)
    targets = target.split(sizes)
    scales = [_scales(part, hessian.diagonal(), granularity, sparse) for part in targets]
    steps = [
        dequantize(torch.ones_like(part, dtype=E4M3), scale, granularity, torch.float32)
        for part, scale in zip(targets, scales, strict=True)
    ]

    # From here on the matrices are K×N, so that a column of the weight is contiguous.
    columns, step = target.T[order], torch.cat(steps).T[order]
    hessian = hessian[order[:, None], order]
    del steps
    rounded, kept = _round_in_order(columns, step, hessian, sparse)
    for _ in range(SWEEPS):
        _descend(rounded, columns, step, hessian, kept)
    if not rounded.isfinite().all():
        return []
    codes = (rounded / step).to(E4M3)[order.argsort()].T
    parts = (part.clone(memory_format=torch.contiguous_format) for part in codes.split(sizes))
    return list(map(Solution, parts, scales, targets))


def _corrected(weight: Tensor, moments: Moments) -> Tensor:
    """The ridge regression from the layer's actual inputs to the original model's outputs.

    It undoes the part of the earlier layers' error that is linear in this layer's input.
    """
    if moments.drift is None:
        return weight
    factor = torch.linalg.cholesky(moments.hessian(CORRECTION_DAMPING))
    return weight + torch.cholesky_solve(moments.drift @ weight.T, factor).T


def _column_order(diagonal: Tensor, group: int) -> Tensor:
    """The largest inputs come first, while many columns are left to make up for their error."""
    groups = diagonal.reshape(-1, group).sum(1).argsort(descending=True, stable=True)
    return (groups[:, None] * group + torch.arange(group, device=groups.device)).flatten()


def _scales(weight: Tensor, importance: Tensor, granularity: Granularity, sparse: bool) -> Tensor:
    """A larger scale costs a floating-point format no precision, and only shifts its grid."""
    weight = weight.contiguous()
    if sparse:
        # The values that survive pruning grow, so they need room.
        return quantize(weight, E4M3, granularity, amax=2 * amax(weight, granularity))[1]
    smallest = quantize(weight, E4M3, granularity)[1]
    if granularity != "row":
        return smallest

    # A row has few important values, so some grid within one octave fits them better by chance.
    def error(scales: Tensor) -> Tensor:
        rounded = dequantize(*quantize(weight, E4M3, "row", scale=scales), "row", torch.float32)
        return rounded.sub_(weight).square_() @ importance

    candidates = [smallest * 2 ** (i / SCALE_CANDIDATES) for i in range(SCALE_CANDIDATES)]
    best = torch.stack([error(scales) for scales in candidates], dim=1).argmin(1, keepdim=True)
    return torch.cat(candidates, dim=1).gather(1, best)


def _nearest(values: Tensor, scales: Tensor, kept: Tensor | None) -> Tensor:
    rounded = (values / scales).clamp_(-LARGEST, LARGEST).to(E4M3).float().mul_(scales)
    return rounded if kept is None else rounded.where(kept, 0)


def _round_in_order(
    columns: Tensor, scales: Tensor, hessian: Tensor, sparse: bool
) -> tuple[Tensor, Tensor | None]:
    """Rounds one column at a time, and moves the later ones to cancel its error.

    Returns the rounded values and, if `sparse`, the mask of those that were kept.
    """
    # The upper Cholesky factor of H⁻¹. Factoring H in reverse order gives its inverse directly.
    identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
    reverse = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    factor = torch.linalg.solve_triangular(reverse, identity, upper=True)
    del identity, reverse
    patterns = _Patterns(factor) if sparse else None
    feedback = factor / factor.diagonal()[:, None]

    values = columns.clone()
    kept = torch.empty_like(values, dtype=torch.bool) if sparse else None
    for start in range(0, len(values), PANEL):
        end = min(start + PANEL, len(values))
        errors = torch.empty_like(values[start:end])
        for j in range(start, end):
            if kept is not None and patterns is not None and j % 4 == 0:
                kept[j : j + 4] = patterns.best(j // 4, values[j : j + 4])
            rounded = _nearest(values[j], scales[j], None if kept is None else kept[j])
            error = torch.sub(values[j], rounded, out=errors[j - start])
            values[j] = rounded
            values[j + 1 : end].addr_(feedback[j, j + 1 : end], error, alpha=-1)
        values[end:].addmm_(feedback[start:end, end:].T, errors, alpha=-1)
    return values, kept


class _Patterns:
    """Chooses among the six ways to prune two of four columns.

    Pruning the pair P costs `w_Pᵀ (C_PP)⁻¹ w_P`, where C is the inverse Hessian of the columns that
    are still free. Unlike a score for each value, this sees that two inputs are correlated.
    """

    def __init__(self, factor: Tensor) -> None:
        self.pairs = torch.tensor(list(itertools.combinations(range(4), 2)), device=factor.device)
        self.masks = (self.pairs[:, :, None] != torch.arange(4, device=factor.device)).all(1)
        groups = torch.arange(len(factor), device=factor.device).view(-1, 4)
        corners = factor[groups[:, :, None], groups[:, None, :]].double()
        inverse = corners.mT @ corners
        pairs = inverse[:, self.pairs[:, :, None], self.pairs[:, None, :]]
        self.costs = torch.linalg.inv(pairs).float()

    def best(self, group: int, values: Tensor) -> Tensor:
        """The 4×N mask of the values to keep."""
        pruned = values[self.pairs]
        return self.masks[(self.costs[group] @ pruned).mul_(pruned).sum(1).argmin(0)].T


def _descend(
    rounded: Tensor, columns: Tensor, scales: Tensor, hessian: Tensor, kept: Tensor | None
) -> None:
    """Gives each column in turn its best values, with all the others as they are now.

    In the first pass only later columns could make up for an error. Here the earlier ones do too.
    """
    errors = columns - rounded
    for start in range(0, len(rounded), PANEL):
        panel = slice(start, start + PANEL)
        coupling = hessian[panel] / hessian.diagonal()[panel, None]
        best = torch.addmm(rounded[panel], coupling, errors)
        for i, j in enumerate(range(start, start + len(best))):
            value = _nearest(best[i], scales[j], None if kept is None else kept[j])
            best[i + 1 :].addr_(coupling[i + 1 :, j], rounded[j] - value)
            rounded[j] = value
        errors[panel] = columns[panel] - rounded[panel]
