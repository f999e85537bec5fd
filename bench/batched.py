"""Benchmarks the batched GEMM against our cuBLASLt and cuDNN back ends, with per-tensor scales."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

import fp8_torch
from checker import Candidate, Case, Checker
from command import Parser
from operands import BF16, cold, normal
from report import Comparison, Floor, floor_goals


class Batch(NamedTuple):
    batches: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def kind(self) -> str:
        return "large" if self.m >= 1024 else "attention" if self.batches >= 128 else "small"


SHAPES = [
    *itertools.starmap(Batch, itertools.product((1, 16), (48, 128), (64, 80), (64, 256))),
    *(Batch(128, m, n, k) for n, k in ((512, 128), (128, 512)) for m in (1, 64)),
    Batch(16, 1024, 1024, 1024),
    Batch(8, 4096, 4096, 4096),
]

OPTIONS: dict[str, dict[str, Any]] = {
    "fp8_precise": {"backend": "cutlass"},
    "fp8_fast": {"backend": "cutlass", "use_fast_accum": True},
    "fp8_precise_no_pdl": {"backend": "cutlass", "overlap": False},
    "cublaslt_precise": {"backend": "cublaslt"},
    "cublaslt_fast": {"backend": "cublaslt", "use_fast_accum": True},
    "cudnn": {"backend": "cudnn"},
}
PRECISE_PEERS = ("cublaslt_precise", "cudnn")
COMPARISONS = [
    Comparison("precise", "the faster vendor", "fp8_precise", PRECISE_PEERS, (Floor(1.0),)),
    Comparison(
        "fast", "the faster vendor", "fp8_fast", ("cublaslt_fast", *PRECISE_PEERS), (Floor(1.0),)
    ),
    Comparison("precise", "cuBLASLt", "fp8_precise", ("cublaslt_precise",)),
    Comparison("precise", "cuDNN", "fp8_precise", ("cudnn",)),
    Comparison("precise, PDL off", "the faster vendor", "fp8_precise_no_pdl", PRECISE_PEERS),
]


def prepare(shape: Batch, device: torch.device) -> Case:
    a, a_scale = fp8_torch.quantize(normal(device, shape.batches, shape.m, shape.k))
    b, b_scale = fp8_torch.quantize(normal(device, shape.batches, shape.n, shape.k))
    expected = a.float() @ b.float().mT * (a_scale * b_scale)
    cold_b = cold(b.mT)

    def candidate(options: dict[str, Any]) -> Candidate:
        return Candidate(
            lambda i: fp8_torch.bmm_fp8(a, cold_b[i], a_scale, b_scale, BF16, **options), expected
        )

    builders = {name: functools.partial(candidate, options) for name, options in OPTIONS.items()}
    return Case(builders, len(cold_b))


def run(checker: Checker, selected: list[Batch]) -> str:
    results = checker.series("batched", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    Parser("batched", __doc__).run(argv, SHAPES, run)
