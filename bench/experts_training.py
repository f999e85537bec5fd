"""Both passes of the grouped linear layer with all their quantizing, in time and in peak memory."""

import functools
import itertools
import math
import random
from typing import NamedTuple

import torch

import fp8_torch
import timing
from checker import Checker, with_progress
from linear_problem import Layer, LinearProblem
from operands import BF16, normal
from report import Comparison, Floor, Goal, TimesFile, figure_table, floor_goals, worst_first

# An expert's share of the rows is log-normal, with this deviation of its logarithm.
UNEVENNESS = 0.5
# Keeps each group's rows aligned for PyTorch. Ours takes any count.
ROW_MULTIPLE = 16
MEMORY_CEILING = 1.4
MIB = 1 << 20


class Stack(NamedTuple):
    experts: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def kind(self) -> str:
        return "training"

    def ends(self) -> list[int]:
        """The same in every run."""
        router = random.Random(0)
        shares = [router.lognormvariate(0, UNEVENNESS) for _ in range(self.experts)]
        units = self.experts * self.m // ROW_MULTIPLE / sum(shares)
        return [round(share * units) * ROW_MULTIPLE for share in itertools.accumulate(shares)]


SHAPES = [Stack(8, 4096, 4096, 7168), Stack(16, 4096, 1536, 2048), Stack(128, 512, 1536, 2048)]
# The recipe, whether the weight's codes are given, and the floors against bf16.
CANDIDATES = {
    "rowwise": (fp8_torch.Recipe("rowwise"), False, (Floor(1.1),)),
    "blockwise": (fp8_torch.Recipe("blockwise"), False, (Floor(1.05),)),
    "rowwise_given_codes": (fp8_torch.Recipe("rowwise"), True, (Floor(1.25), Floor(1.25, "128x*"))),
}
COMPARISONS = [
    Comparison(name, "bf16", f"fp8_{name}", ("bf16",), floors)
    for name, (_, _, floors) in CANDIDATES.items()
]


class GroupedProblem(LinearProblem):
    def __init__(self, shape: Stack, device: torch.device) -> None:
        experts, m, n, k = shape
        self.weight = torch.nn.Parameter(normal(device, experts, n, k) * k**-0.5)
        self.bf16 = torch.nn.Linear(k, n, bias=False, device="meta", dtype=BF16)
        self.bf16.weight = self.weight
        self.x = normal(device, experts * m, k).requires_grad_()
        self.gradient = normal(device, experts * m, n)
        self.ends = shape.ends()
        self.offs = torch.tensor(self.ends, dtype=torch.int32, device=device)

    def layer(self, name: str) -> Layer:
        weight, offs = self.weight, self.offs
        if name == "bf16":
            return lambda x: torch._grouped_mm(x, weight.mT, offs)
        recipe, is_given, _ = CANDIDATES[name.removeprefix("fp8_")]
        codes = fp8_torch.grouped_weight_codes(weight, recipe) if is_given else None
        return lambda x: fp8_torch.grouped_linear(x, weight, offs, recipe, codes=codes)

    @functools.cached_property
    def _expected(self) -> tuple[torch.Tensor, ...]:
        x, g = (it.detach().tensor_split(self.ends[:-1]) for it in (self.x, self.gradient))
        groups = zip(x, self.weight.detach(), g, strict=True)
        y, grad_x, grad_w = zip(*((x @ w.T, g @ w, g.T @ x) for x, w, g in groups), strict=True)
        return torch.cat(y).float(), torch.cat(grad_x).float(), torch.stack(grad_w).float()


def measure(checker: Checker, shape: Stack) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds and peak mebibytes, by candidate."""
    problem = GroupedProblem(shape, checker.device)
    steps, peaks = {}, {}
    for name in filter(checker.wants, ["bf16", *(it.ours for it in COMPARISONS)]):
        with checker.attempt(name, shape):
            layer = problem.layer(name)
            problem.check(layer)
            peaks[name] = problem.peak_bytes(layer) / MIB
            steps[name] = functools.partial(problem.step, layer)
    return checker.time(steps, 1, shape), peaks


def run(checker: Checker, selected: list[Stack]) -> str:
    results: TimesFile[Stack] = TimesFile("experts_training", checker.device_name)
    peaks = {}
    with timing.on_capture_stream():
        for shape in with_progress(selected):
            times, peaks[shape] = measure(checker, shape)
            results.add(shape, times, {})
    ratios = (it.ratio(row) for it in COMPARISONS for row in peaks.values())
    share = 1 / min(ratios, key=worst_first, default=math.nan)
    memory = Goal("highest peak memory as a share of bf16's", share, MEMORY_CEILING, True)
    report = results.report(COMPARISONS, [*floor_goals(results.times, COMPARISONS), memory])
    return f"\n{figure_table('peak MiB', peaks)}\n{report}"
