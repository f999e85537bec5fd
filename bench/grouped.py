"""Races the grouped GEMM against torch._scaled_grouped_mm, and its block scales against its rows'.

A shape is ROUTING:EXPERTSxMxNxK, where M is the rows of an average expert.
"""

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fp8_torch
from command import Parser
from operands import BF16, E4M3, MODES, Granularity, cold, decode, normal
from referee import Contender, Heat, Referee
from report import Comparison, floor_goals

ROUTINGS = ("even", "skewed")
# Under skewed routing, how likely a row is to go to each of four experts.
SKEW = (0.8, 0.1, 0.1, 0.0)
# Keeps each expert's scales 16-byte aligned for the peer. Ours takes any count.
ROW_MULTIPLE = 4


class Experts(NamedTuple):
    routing: str
    experts: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.routing}:{self.experts}x{self.m}x{self.n}x{self.k}"

    @property
    def kind(self) -> str:
        return self.routing

    def counts(self) -> list[int]:
        """The rows of each expert, the same in every run."""
        if self.routing == "even":
            return [self.m] * self.experts
        router = random.Random(0)
        odds = [SKEW[expert % len(SKEW)] for expert in range(self.experts)]
        router.shuffle(odds)
        draws = router.choices(range(self.experts), odds, k=self.experts * self.m // ROW_MULTIPLE)
        return [draws.count(expert) * ROW_MULTIPLE for expert in range(self.experts)]


SHAPES = [
    Experts(routing, *size)
    for size in ((8, 1024, 4096, 7168), (32, 128, 7168, 2048), (32, 16, 4096, 7168))
    for routing in ROUTINGS
]
COMPARISONS = [
    *(Comparison(m, f"torch, {m}", f"fp8_{m}", (f"torch_{m}",), 1.05) for m in MODES),
    # Block scales always accumulate precisely.
    Comparison("block scales", "our row scales, precise", "fp8_blocks", ("fp8_precise",), 0.9),
    Comparison("block scales", "our row scales, fast", "fp8_blocks", ("fp8_fast",)),
    Comparison("block scales", "torch, fast", "fp8_blocks", ("torch_fast",)),
]


class Operands:
    """Packed rows and a stack of weights, quantized one way."""

    def __init__(
        self, shape: Experts, device: torch.device, of_rows: Granularity, of_weights: Granularity
    ) -> None:
        experts, counts = shape.experts, shape.counts()
        x, w = (normal(device, experts * rows, shape.k) for rows in (shape.m, shape.n))
        self.a, a_scales = fp8_torch.quantize(x, E4M3, of_rows)
        b, b_scales = fp8_torch.quantize(w, E4M3, of_weights)
        b, b_scales = b.unflatten(0, (experts, -1)), b_scales.unflatten(0, (experts, -1))
        groups = zip(decode(self.a, a_scales).split(counts), b, b_scales, strict=True)
        self.expected = torch.cat([rows @ decode(*weight).T for rows, *weight in groups])

        self.cold_b = cold(b.mT)
        self.ends = torch.tensor([*itertools.accumulate(counts)], dtype=torch.int32, device=device)
        by_row = of_rows == "row"
        self.scales = (a_scales[:, 0], b_scales[..., 0]) if by_row else (a_scales, b_scales.mT)

    def contender(self, gemm: Callable[..., torch.Tensor], **options: Any) -> Contender:
        def call(index: int) -> torch.Tensor:
            b = self.cold_b[index]
            return gemm(self.a, b, *self.scales, offs=self.ends, out_dtype=BF16, **options)

        return Contender(call, self.expected)


def prepare(shape: Experts, device: torch.device) -> Heat:
    rows = Operands(shape, device, "row", "row")
    blocks = Operands(shape, device, "1x128", "128x128")
    gemms: dict[str, Callable[..., torch.Tensor]] = {
        "fp8": fp8_torch.scaled_grouped_mm,
        "torch": torch._scaled_grouped_mm,
    }
    contenders = {
        f"{name}_{mode}": rows.contender(gemm, use_fast_accum=mode == "fast")
        for mode in MODES
        for name, gemm in gemms.items()
    }
    return Heat(contenders | {"fp8_blocks": blocks.contender(gemms["fp8"])}, len(rows.cold_b))


def run(referee: Referee, selected: list[Experts]) -> str:
    results = referee.series("grouped", selected, prepare)
    goals = []
    for routing in ROUTINGS:
        times = {shape: us for shape, us in results.times.items() if shape.routing == routing}
        goals += floor_goals(times, COMPARISONS, f"{routing} routing: ")
    return results.report(COMPARISONS, goals)


def main(argv: list[str]) -> None:
    Parser("grouped", __doc__).run(argv, SHAPES, run)
