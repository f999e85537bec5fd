"""Benchmarks decode GEMMs against a copy of memory, and gives the weight-only GEMM's rate in a
prefill. It needs no peer, so it runs on any GPU, and under FP8_EMULATE_ARCH."""

import math

import torch

import fp8_torch
import shapes
from checker import Candidate, Case, Checker
from command import Parser
from operands import BF16, cold, layer_weights, normal, quantize_rows
from report import Comparison, Floor, Goal, figure_table, floor_goals, goal_table, worst_first
from shapes import Shape

SHAPES = shapes.grid(shapes.LLAMA_8B + shapes.LLAMA_70B, (1, 16, 4096))
FLOORS = (Floor(0.7), Floor(0.7, each=True))
COMPARISONS = [
    Comparison("row scales", "a copy", "rowwise", ("copy",), FLOORS),
    Comparison("weight-only", "a copy", "weight_only_bf16", ("copy",), FLOORS),
]
TFLOPS_FLOOR = 350
PREFILL = ("weight_only_bf16", "weight_only_f16")


def prepare(shape: Shape, device: torch.device) -> Case:
    weights = layer_weights(shape.n, shape.k, device)
    x = normal(device, shape.m, shape.k)

    def weight_only(x: torch.Tensor) -> Candidate:
        expected = (x.float() @ weights.unscaled).mul_(weights.scales)
        return Candidate(
            lambda i: fp8_torch.weight_only_mm(x, weights.cold[i], weights.scales), expected
        )

    def rowwise() -> Candidate:
        a, scales = quantize_rows(x)
        return Candidate(
            lambda i: fp8_torch.scaled_mm(
                a, weights.cold[i], scales, weights.scales, out_dtype=BF16
            ),
            (a.float() @ weights.unscaled) * scales * weights.scales,
        )

    def copy() -> Candidate:
        """Moves as many bytes, read and written, as the weight holds."""
        source = normal(device, shape.n * shape.k // 2 // BF16.itemsize)
        sources, targets = (cold(source, len(weights.cold)) for _ in range(2))
        return Candidate(lambda i: targets[i].copy_(sources[i]), source.float())

    builders = {"weight_only_bf16": lambda: weight_only(x)}
    if shape.kind == "decode":
        builders |= {"rowwise": rowwise, "copy": copy}
    else:
        builders |= {"weight_only_f16": lambda: weight_only(x.half())}
    return Case(builders, len(weights.cold))


def run(checker: Checker, selected: list[Shape]) -> str:
    results = checker.series("bandwidth", selected, prepare)
    rates = {
        shape: {name: shape.tflops(times.get(name, math.nan)) for name in PREFILL}
        for shape, times in results.times.items()
        if shape.kind != "decode"
    }
    results.times = {shape: us for shape, us in results.times.items() if shape not in rates}
    goals, parts = floor_goals(results.times, COMPARISONS), []
    if rates:
        worst = min((rate for row in rates.values() for rate in row.values()), key=worst_first)
        goals.append(Goal(f"weight-only TFLOP/s (worst of {len(rates)})", worst, TFLOPS_FLOOR))
        parts.append(figure_table("TFLOP/s", rates))
    parts.append(results.report(COMPARISONS, goals) if results.times else goal_table(goals))
    return "\n\n".join(parts)


def main(argv: list[str]) -> None:
    parser = Parser("bandwidth", __doc__)
    parser.set_defaults(rounds=5, round_us=2000)
    parser.run(argv, SHAPES, run)
