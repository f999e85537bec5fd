"""Races the block-scaled GEMM against cuBLASLt's, through torch._scaled_mm.

Activations are in groups of 1×128. Weights are in blocks of 128×128, or in such groups too.
"""

import functools
from collections.abc import Callable

import torch

import fp8_torch
import shapes
import timing
from command import Parser
from operands import BF16, E4M3, Granularity, cold, decode, normal
from referee import Contender, Heat, Referee
from report import Comparison, floor_goals
from shapes import Shape

SHAPES = shapes.grid(shapes.DEEPSEEK_V3, (16, 128, 4096))
COMPARISONS = [
    Comparison("128x128 weights", "cuBLASLt", "fp8_128x128", ("torch_128x128",), 1.1),
    Comparison("128x128, overlap off", "cuBLASLt", "fp8_128x128_no_overlap", ("torch_128x128",)),
    Comparison("1x128 weights", "cuBLASLt", "fp8_1x128", ("torch_1x128",)),
    Comparison("1x128, overlap off", "cuBLASLt", "fp8_1x128_no_overlap", ("torch_1x128",)),
]


def column_major(scales: torch.Tensor) -> torch.Tensor:
    return scales.T.contiguous().T


def contenders(x: torch.Tensor, w: torch.Tensor, granularity: Granularity) -> dict[str, Contender]:
    """Each gets its scales in the order that it wants. Both accumulate precisely."""
    a, a_scales = fp8_torch.quantize(x, E4M3, "1x128")
    b, b_scales = fp8_torch.quantize(w, E4M3, granularity)
    expected = decode(a, a_scales) @ decode(b, b_scales).T
    cold_b = cold(b.T)

    def contender(
        gemm: Callable[..., torch.Tensor], a_scales: torch.Tensor, b_scales: torch.Tensor
    ) -> Contender:
        return Contender(
            lambda i: gemm(a, cold_b[i], a_scales, b_scales.T, out_dtype=BF16), expected
        )

    # cuBLASLt reads the scales of groups down the rows, and those of blocks along K.
    vendor_b_scales = column_major(b_scales) if granularity == "1x128" else b_scales.contiguous()
    no_overlap = functools.partial(fp8_torch.scaled_mm, overlap=False)
    return {
        f"fp8_{granularity}": contender(fp8_torch.scaled_mm, a_scales, b_scales),
        f"fp8_{granularity}_no_overlap": contender(no_overlap, a_scales, b_scales),
        f"torch_{granularity}": contender(
            torch._scaled_mm, column_major(a_scales), vendor_b_scales
        ),
    }


def prepare(shape: Shape, device: torch.device) -> Heat:
    x, w = normal(device, shape.m, shape.k), normal(device, shape.n, shape.k)
    return Heat(contenders(x, w, "128x128") | contenders(x, w, "1x128"), timing.copies(w.numel()))


def run(referee: Referee, selected: list[Shape]) -> str:
    results = referee.series("blockwise", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    Parser("blockwise", __doc__).run(argv, SHAPES, run)
