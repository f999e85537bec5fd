"""Benchmarks the outputs other than aligned bf16 against tuned cuBLASLt, with per-tensor scales.

A shape is OUTPUT:MxNxK. The outputs are e4m3, f32, add-bf16 and add-f32, which add the product to
what the output holds, and unaligned: bf16 with an N that cuBLASLt needs padded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fp8_torch
from checker import SAME_CODES, Candidate, Case, Checker, Tolerance
from command import Parser
from operands import BF16, E4M3, MODES, cold, normal, pad_rows
from peers import at_least_as_accurate, cublaslt
from report import Comparison, Floor, floor_goals

DTYPES = {
    "e4m3": E4M3,
    "f32": torch.float32,
    "add-bf16": BF16,
    "add-f32": torch.float32,
    "unaligned": BF16,
}
# Rounding to E4M3 costs 2.7% of the norm, and an element up to 1/16 of its value.
ROUNDED_TO_E4M3 = Tolerance(relative=0.035, element=0.5)
CUBLASLT_N_MULTIPLE = 16


class Product(NamedTuple):
    output: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.output}:{self.m}x{self.n}x{self.k}"

    @property
    def kind(self) -> str:
        return self.output


SIZES = [(256, 6144, 4096), (1024, 6144, 4096), (4096, 6144, 4096), (4096, 16384, 512)]
SHAPES = [
    *(Product(output, *size) for output in DTYPES if output != "unaligned" for size in SIZES),
    # GPT-2's vocabulary.
    Product("unaligned", 2048, 50257, 768),
]
FLOORS = tuple(Floor(0.8 if output == "unaligned" else 0.95, output) for output in DTYPES)
COMPARISONS = [
    Comparison(
        mode,
        "tuned cuBLASLt",
        f"fp8_{mode}",
        tuple(f"cublaslt_{peer_mode}" for peer_mode in at_least_as_accurate(mode)),
        FLOORS if mode == "precise" else (),
        optional_peers=tuple(f"torch_{peer_mode}" for peer_mode in at_least_as_accurate(mode)),
    )
    for mode in ("precise", "fast")
]


class Operands:
    def __init__(self, shape: Product, device: torch.device) -> None:
        self.shape, self.dtype = shape, DTYPES[shape.output]
        self.x, x_scale = fp8_torch.quantize(normal(device, shape.m, shape.k))
        codes, scale = fp8_torch.quantize(normal(device, shape.n, shape.k))
        self.scales = x_scale.view(()), scale.view(())
        self.padded = cold(pad_rows(codes, CUBLASLT_N_MULTIPLE).T)
        self.expected = self.x.float() @ codes.float().T * (x_scale * scale)
        self.adds = shape.output.startswith("add")
        if self.adds:
            # As large as the product, so that the check fails without either term.
            self.initial = normal(device, shape.m, shape.n) * shape.k**0.5
            self.expected += self.initial

    def ours(self, mode: str) -> Candidate:
        out = self._new_output(self.shape.n)
        weights = [weight[:, : self.shape.n] for weight in self.padded]
        options: dict[str, Any] = {"out": out, "use_fast_accum": mode == "fast"}
        if self.adds:
            options["add_to_output"] = True
        plan = fp8_torch.list_plans(self.x, weights[0], self.dtype, mode == "fast")[0]
        return self._candidate(
            lambda i: fp8_torch.scaled_mm(self.x, weights[i], *self.scales, **options), out, plan
        )

    def tuned_cublaslt(self, mode: str) -> Candidate:
        out = self._new_output(self.padded[0].shape[1])
        gemm = cublaslt.TunedGemm(self.x, self.padded, self.scales, out, mode == "fast", self.adds)
        return self._candidate(functools.partial(gemm, self.x), out, gemm.plan)

    def scaled_mm(self, mode: str) -> Candidate:
        options: dict[str, Any] = {"out_dtype": self.dtype, "use_fast_accum": mode == "fast"}
        return self._candidate(
            lambda i: torch._scaled_mm(self.x, self.padded[i], *self.scales, **options)
        )

    def _new_output(self, n: int) -> torch.Tensor:
        return self.x.new_zeros((self.shape.m, n), dtype=self.dtype)

    def _candidate(
        self, call: Callable[[int], torch.Tensor], out: torch.Tensor | None = None, plan: str = ""
    ) -> Candidate:
        def result() -> torch.Tensor:
            if self.adds and out is not None:
                out.copy_(self.initial)
            # A copy, since the check would leave NaNs for the timed calls to add to.
            return call(0)[:, : self.shape.n].clone()

        tolerance = ROUNDED_TO_E4M3 if self.dtype == E4M3 else SAME_CODES
        return Candidate(call, self.expected, plan, result, tolerance)


def prepare(shape: Product, device: torch.device) -> Case:
    operands = Operands(shape, device)
    libraries = {"fp8": operands.ours, "cublaslt": operands.tuned_cublaslt}
    if not operands.adds:
        libraries["torch"] = operands.scaled_mm
    builders = {
        f"{name}_{mode}": functools.partial(build, mode)
        for name, build in libraries.items()
        for mode in MODES
    }
    return Case(builders, len(operands.padded))


def run(checker: Checker, selected: list[Product]) -> str:
    results = checker.series("outputs", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    Parser("outputs", __doc__).run(argv, SHAPES, run)
