"""Benchmarks the grouped GEMM: row scales against torch._scaled_grouped_mm, and block scales
against DeepGEMM in the faster of its contiguous and masked layouts.

A shape is ROUTING:EXPERTSxMxNxK, where M is the rows of an average expert.
"""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fp8_torch
import precompile
from checker import Builders, Candidate, Case, Checker
from command import Parser
from operands import BF16, E4M3, MODES, Granularity, cold, decode, normal
from peers import deepgemm
from report import Comparison, Floor, floor_goals

ROUTINGS = ("even", "skewed")
# Under skewed routing, how likely a row is to go to each of four experts.
SKEW = (0.8, 0.1, 0.1, 0.0)
# Keeps each expert's scales 16-byte aligned for PyTorch. Ours takes any count.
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


SIZES = [
    (8, 1024, 4096, 7168),
    (32, 128, 7168, 2048),
    (32, 16, 4096, 7168),
    # The gate and up projections of Qwen3-30B-A3B's experts, in decode and in prefill.
    (128, 4, 1536, 2048),
    (128, 256, 1536, 2048),
]
SHAPES = [Experts(routing, *size) for size in SIZES for routing in ROUTINGS]
DEEPGEMM_LAYOUTS = {"deepgemm_contiguous": deepgemm.contiguous, "deepgemm_masked": deepgemm.masked}


def for_each_routing(bound: float) -> tuple[Floor, ...]:
    return tuple(Floor(bound, routing) for routing in ROUTINGS)


COMPARISONS = [
    Comparison(
        "block scales",
        "DeepGEMM",
        "fp8_blocks",
        tuple(DEEPGEMM_LAYOUTS),
        (Floor(1.04), Floor(0.95, each=True)),
    ),
    *(
        Comparison(
            mode, f"torch, {mode}", f"fp8_{mode}", (f"torch_{mode}",), for_each_routing(1.05)
        )
        for mode in MODES
    ),
    # Block scales always accumulate precisely.
    Comparison(
        "block scales",
        "our row scales, precise",
        "fp8_blocks",
        ("fp8_precise",),
        for_each_routing(0.9),
    ),
    Comparison("block scales", "our row scales, fast", "fp8_blocks", ("fp8_fast",)),
    Comparison("block scales", "torch, fast", "fp8_blocks", ("torch_fast",)),
]


class Operands:
    """Rows in the contiguous layout and a stack of weights, with one kind of scales."""

    def __init__(
        self, shape: Experts, device: torch.device, of_rows: Granularity, of_weights: Granularity
    ) -> None:
        experts, counts = shape.experts, shape.counts()
        self.counts = counts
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
        self._for_deepgemm = deepgemm.Operands(
            self.a, a_scales, [b.mT for b in self.cold_b], b_scales
        )

    def deepgemm(self, name: str) -> Candidate:
        gemm = DEEPGEMM_LAYOUTS[name](self._for_deepgemm, self.counts)
        return Candidate(gemm.call, self.expected, result=gemm.result)

    def candidate(self, gemm: Callable[..., torch.Tensor], **options: Any) -> Candidate:
        def call(index: int) -> torch.Tensor:
            b = self.cold_b[index]
            return gemm(self.a, b, *self.scales, offs=self.ends, out_dtype=BF16, **options)

        return Candidate(call, self.expected)


def prepare(shape: Experts, device: torch.device) -> Case:
    rows = Operands(shape, device, "row", "row")
    blocks = Operands(shape, device, "1x128", "128x128")
    gemms: dict[str, Callable[..., torch.Tensor]] = {
        "fp8": fp8_torch.scaled_grouped_mm,
        "torch": torch._scaled_grouped_mm,
    }
    builders: Builders = {
        f"{name}_{mode}": functools.partial(rows.candidate, gemm, use_fast_accum=mode == "fast")
        for mode in MODES
        for name, gemm in gemms.items()
    }
    builders["fp8_blocks"] = functools.partial(blocks.candidate, gemms["fp8"])
    builders |= {name: functools.partial(blocks.deepgemm, name) for name in DEEPGEMM_LAYOUTS}
    return Case(builders, len(rows.cold_b))


def compile_peer(shape: Experts) -> None:
    operands = deepgemm.Operands.zeros(shape.experts * shape.m, shape.n, shape.k, shape.experts)
    for layout in DEEPGEMM_LAYOUTS.values():
        layout(operands, shape.counts()).call(0)


def run(checker: Checker, selected: list[Experts]) -> str:
    results = checker.series("grouped", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    parser = Parser("grouped", __doc__)
    parser.set_defaults(rounds=15)
    parser.run(argv, SHAPES, run, precompile.Peer(deepgemm.MODULE, compile_peer))
