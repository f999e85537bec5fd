"""Benchmarks the weight-only GEMM, whose activations stay in bf16, against bf16 and Humming."""

import functools

import torch

import fp8_torch
import precompile
import shapes
from checker import Candidate, Case, Checker
from command import Parser
from operands import BF16, E4M3, Weights, cold, layer_weights, normal
from peers import humming
from report import Comparison, Floor, floor_goals
from shapes import Shape

SHAPES = shapes.grid(shapes.LLAMA_8B + shapes.LLAMA_70B, (1, 4, 12, 16, 256, 512, 1024, 4096))
# The floor at decode is what the first release measured on an H100.
FLOORS = (Floor(1.89, "decode"), Floor(0.92, "mid,large"))
COMPARISONS = [
    Comparison("weight-only", "bf16", "fp8", ("bf16",), FLOORS),
    Comparison("weight-only", "Humming", "fp8", ("humming",)),
    Comparison("weight-only, PDL off", "bf16", "fp8_no_pdl", ("bf16",)),
]


@functools.lru_cache(maxsize=1)
def bf16_weights(weights: Weights) -> list[torch.Tensor]:
    return cold((weights.unscaled * weights.scales).to(BF16), len(weights.cold))


@functools.lru_cache(maxsize=1)
def humming_layer(weights: Weights) -> humming.Layer:
    return humming.Layer(weights.cold[0].T, weights.scales.T, len(weights.cold))


def prepare(shape: Shape, device: torch.device) -> Case:
    weights = layer_weights(shape.n, shape.k, device)
    x, unquantized = normal(device, shape.m, shape.k), bf16_weights(weights)
    expected = (x.float() @ weights.unscaled).mul_(weights.scales)

    def ours(overlap: bool) -> Candidate:
        return Candidate(
            lambda i: fp8_torch.weight_only_mm(x, weights.cold[i], weights.scales, overlap=overlap),
            expected,
        )

    builders = {
        "fp8": lambda: ours(overlap=True),
        "fp8_no_pdl": lambda: ours(overlap=False),
        "bf16": lambda: Candidate(lambda i: torch.mm(x, unquantized[i]), expected),
        "humming": lambda: Candidate(humming_layer(weights).bind(x), expected),
    }
    return Case(builders, len(weights.cold))


def compile_peer(shape: Shape) -> None:
    with torch.device("cuda"):
        codes, scales = torch.zeros(shape.n, shape.k, dtype=E4M3), torch.ones(shape.n, 1)
        x = torch.zeros(shape.m, shape.k, dtype=BF16)
    humming.Layer(codes, scales, copies=1).bind(x)(0)


def run(checker: Checker, selected: list[Shape]) -> str:
    results = checker.series("weight-only", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    parser = Parser("weight-only", __doc__)
    parser.set_defaults(rounds=7, round_us=2000)
    parser.run(argv, SHAPES, run, precompile.Peer(humming.MODULE, compile_peer))
