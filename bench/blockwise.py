"""Benchmarks the block-scaled GEMM against DeepGEMM, and against cuBLASLt in torch._scaled_mm.

Activations have a scale for each 1×128 block. Weights have one for each 128×128 or 1×128 block.
"""

import functools
from collections.abc import Callable

import torch

import fp8_torch
import precompile
import shapes
import timing
from checker import Builders, Candidate, Case, Checker
from command import Parser
from operands import BF16, E4M3, Granularity, cold, column_major, decode, normal
from peers import deepgemm
from report import Comparison, Floor, floor_goals
from shapes import Shape

SHAPES = shapes.grid(shapes.DEEPSEEK_V3, (16, 128, 1024, 4096))
COMPARISONS = [
    Comparison(
        "128x128 weights",
        "DeepGEMM",
        "fp8_128x128",
        ("deepgemm",),
        (Floor(0.98, "1024x*,4096x*"), Floor(1.03)),
    ),
    Comparison(
        "128x128 weights",
        "cuBLASLt",
        "fp8_128x128",
        ("torch_128x128",),
        (Floor(1.1, "16x*,128x*,4096x*"),),
    ),
    Comparison("128x128, PDL off", "cuBLASLt", "fp8_128x128_no_pdl", ("torch_128x128",)),
    Comparison(
        "1x128 weights", "cuBLASLt", "fp8_1x128", ("torch_1x128",), (Floor(0.97, "4096x*"),)
    ),
    Comparison("1x128, PDL off", "cuBLASLt", "fp8_1x128_no_pdl", ("torch_1x128",)),
]


def builders(x: torch.Tensor, w: torch.Tensor, granularity: Granularity) -> Builders:
    """Each candidate gets its scales in the order that it prefers. All accumulate precisely."""
    a, a_scales = fp8_torch.quantize(x, E4M3, "1x128")
    b, b_scales = fp8_torch.quantize(w, E4M3, granularity)
    expected = decode(a, a_scales) @ decode(b, b_scales).T
    cold_b = cold(b)

    def candidate(
        gemm: Callable[..., torch.Tensor], a_scales: torch.Tensor, b_scales: torch.Tensor
    ) -> Candidate:
        return Candidate(
            lambda i: gemm(a, cold_b[i].T, a_scales, b_scales.T, out_dtype=BF16), expected
        )

    # cuBLASLt reads the scales of 1×128 blocks down the rows, and those of 128×128 blocks along K.
    vendor_scales = (
        column_major(a_scales),
        (column_major(b_scales) if granularity == "1x128" else b_scales),
    )
    no_pdl = functools.partial(fp8_torch.scaled_mm, overlap=False)
    found: Builders = {
        f"fp8_{granularity}": lambda: candidate(fp8_torch.scaled_mm, a_scales, b_scales),
        f"fp8_{granularity}_no_pdl": lambda: candidate(no_pdl, a_scales, b_scales),
        f"torch_{granularity}": lambda: candidate(torch._scaled_mm, *vendor_scales),
    }
    if granularity == "128x128":
        operands = deepgemm.Operands(a, a_scales, cold_b, b_scales)
        found["deepgemm"] = lambda: Candidate(deepgemm.dense(operands), expected)
    return found


def prepare(shape: Shape, device: torch.device) -> Case:
    x, w = normal(device, shape.m, shape.k), normal(device, shape.n, shape.k)
    return Case(builders(x, w, "128x128") | builders(x, w, "1x128"), timing.copies(w.numel()))


def compile_peer(shape: Shape) -> None:
    deepgemm.dense(deepgemm.Operands.zeros(*shape))(0)


def run(checker: Checker, selected: list[Shape]) -> str:
    results = checker.series("blockwise", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    parser = Parser("blockwise", __doc__)
    parser.set_defaults(rounds=15)
    parser.run(argv, SHAPES, run, precompile.Peer(deepgemm.MODULE, compile_peer))
