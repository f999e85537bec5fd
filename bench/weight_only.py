"""Races the weight-only GEMM, whose activations stay in bf16, against PyTorch's bf16 GEMM."""

import torch

import fp8_torch
import shapes
from command import Parser
from operands import BF16, cold, layer_weights, normal
from referee import Contender, Heat, Referee
from report import Comparison, floor_goals
from shapes import Shape

SHAPES = shapes.grid(shapes.LLAMA_8B + shapes.LLAMA_70B, (1, 4, 12, 16))
COMPARISONS = [
    Comparison("weight-only", "bf16", "fp8", ("bf16",), 1.5),
    Comparison("weight-only, overlap off", "bf16", "fp8_no_overlap", ("bf16",)),
]


def prepare(shape: Shape, device: torch.device) -> Heat:
    weights = layer_weights(shape.n, shape.k, device)
    values = weights.unscaled * weights.scales
    wide = cold(values.to(BF16), len(weights.cold))
    x = normal(device, shape.m, shape.k)
    expected = x.float() @ values

    def ours(overlap: bool) -> Contender:
        return Contender(
            lambda i: fp8_torch.weight_only_mm(x, weights.cold[i], weights.scales, overlap=overlap),
            expected,
        )

    bf16 = Contender(lambda i: torch.mm(x, wide[i]), expected)
    return Heat({"fp8": ours(True), "fp8_no_overlap": ours(False), "bf16": bf16}, len(wide))


def run(referee: Referee, selected: list[Shape]) -> str:
    results = referee.series("weight-only", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    Parser("weight-only", __doc__).run(argv, SHAPES, run)
