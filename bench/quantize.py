"""Benchmarks each quantize op against torch.compile of the same formula, and a plain copy."""

import argparse
import csv
import fnmatch
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

import precompile
import timing
from options import positive
from quantize_ops import E4M3, LAYER_NORM, OPS, Form, Operands
from report import geomean, results_dir, table

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
LARGE_SHAPES = [(8192, 4096), (16384, 7168)]
SMALL_SHAPE = (16, 4096)
LAYER_NORM_SHAPE = (4, 2048, 4096)
COPY_MOVES = 4  # bytes an element
MAX_WORKERS = 15


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.op} {self.size} {self.dtype}"


class Result(NamedTuple):
    case: Case
    us: dict[str, float]

    @property
    def speedup(self) -> float:
        return self.us["compiled"] / self.us["ours"]

    @property
    def bandwidth(self) -> float:
        """The rate at which we move the necessary bytes, as a share of the copy's."""
        return OPS[self.case.op].moved / self.us["ours"] / (COPY_MOVES / self.us["copy"])


def all_cases() -> list[Case]:
    """Cases with the same operands are neighbours."""
    ops_by_shape: dict[tuple[int, ...], list[str]] = {LAYER_NORM_SHAPE: [LAYER_NORM]}
    ops_by_shape |= {shape: list(OPS) for shape in (*LARGE_SHAPES, SMALL_SHAPE)}
    return [
        Case(op, shape, dtype)
        for dtype in DTYPES
        for shape, ops in ops_by_shape.items()
        for op in ops
    ]


def compile_peer(op: str) -> Form:
    # Past its limit of shapes for one function, dynamo would refuse to compile.
    torch._dynamo.config.recompile_limit = len(all_cases())
    return torch.compile(OPS[op].formula, fullgraph=True, dynamic=False)


def _fill_cache(case: Case) -> None:
    precompile.configure_inductor()
    compile_peer(case.op)(Operands.random(case.shape, DTYPES[case.dtype], torch.device("cuda")))


def check(case: Case, ours: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """PyTorch rounds a few steps differently, which now and then moves a code to its neighbour."""

    def steps(codes: torch.Tensor) -> torch.Tensor:
        bits = codes.view(torch.uint8).short()
        return torch.where(bits > 0x7F, 0x80 - bits, bits)

    for index, (got, want) in enumerate(zip(ours, expected, strict=True)):
        right = got.dtype == want.dtype and got.numel() == want.numel()
        if right and got.dtype == E4M3:
            distance = (steps(got).flatten() - steps(want).flatten()).abs()
            right = bool(distance.max() <= 1 and distance.count_nonzero() <= got.numel() / 100)
        elif right:
            right = torch.allclose(got.flatten(), want.flatten(), rtol=1e-4, atol=0)
        if not right:
            raise AssertionError(f"{case}: our result {index} differs from the formula's")


def measure(case: Case, operands: Sequence[Operands], rounds: int) -> Result:
    op = OPS[case.op]
    check(case, op.ours(operands[0]), op.formula(operands[0]))
    forms: dict[str, Form] = {
        "ours": op.ours,
        "compiled": compile_peer(case.op),
        "copy": lambda t: [t.x.clone()],
    }
    if case.shape == LAYER_NORM_SHAPE:
        forms["eager"] = op.formula
        forms["norm alone"] = lambda t: [functional.layer_norm(t.x, t.bias.shape, t.weight, t.bias)]

    def call(form: Form, index: int) -> object:
        return form(operands[index % len(operands)])

    candidates: dict[str, timing.Call] = {
        name: functools.partial(call, f) for name, f in forms.items()
    }
    # A replay has a fixed cost of a few microseconds, which enough calls make negligible.
    calls = len(operands) * -(-8 // len(operands))
    return Result(case, timing.measure(candidates, calls, rounds))


def run(cases: Sequence[Case], device: torch.device, name: str, rounds: int) -> list[Result]:
    """Writes each result as it comes, so that a run cut short keeps what it measured."""
    torch.manual_seed(0)
    results: list[Result] = []
    with (results_dir() / "quantize.csv").open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["device", "op", "shape", "dtype", "candidate", "us"])
        for (shape, dtype), neighbours in itertools.groupby(cases, lambda c: (c.shape, c.dtype)):
            # The smallest input of any op, its codes, has one byte an element.
            count = timing.copies(torch.Size(shape).numel())
            operands = [Operands.random(shape, DTYPES[dtype], device) for _ in range(count)]
            for case in neighbours:
                if sys.stderr.isatty():
                    print(f"{len(results)}/{len(cases)} {case!s:40}", end="\r", file=sys.stderr)
                results.append(measure(case, operands, rounds))
                writer.writerows(
                    (name, case.op, case.size, dtype, candidate, f"{us:.2f}")
                    for candidate, us in results[-1].us.items()
                )
    return results


def times_table(results: Iterable[Result]) -> str:
    header = ["op", "shape", "dtype", "ours, µs", "compiled", "copy", "speed-up", "of the copy"]
    rows = [
        [
            *(r.case.op, r.case.size, r.case.dtype),
            *(f"{r.us[name]:.2f}" for name in ("ours", "compiled", "copy")),
            f"{r.speedup:.2f}",
            "" if r.case.shape == SMALL_SHAPE else f"{r.bandwidth:.0%}",
        ]
        for r in results
    ]
    return table(header, rows)


def summary_table(results: Sequence[Result]) -> str:
    large = [r for r in results if r.case.shape in LARGE_SHAPES]
    single = [r for r in large if OPS[r.case.op].single_pass]
    small = [r for r in results if r.case.shape == SMALL_SHAPE]
    rows: list[tuple[str, float, float, object]] = []
    if single:
        worst = min(single, key=lambda r: r.bandwidth)
        rows.append(("least share of the copy, single pass", worst.bandwidth, 0.85, worst.case))
    for label, members in (("large", large), ("small", small)):
        if members:
            worst = min(members, key=lambda r: r.speedup)
            rows.append((f"least speed-up, {label}", worst.speedup, 1 / 1.03, worst.case))
    if large:
        mean = geomean(r.speedup for r in large)
        rows.append(("geometric mean of speed-ups, large", mean, 1.25, f"{len(large)} cases"))
    for r in results:
        if r.case.shape == LAYER_NORM_SHAPE:
            times = ", ".join(f"{name} {us:.1f}" for name, us in r.us.items())
            rows.append((f"speed-up, {r.case}", r.speedup, 1.4, f"µs: {times}"))
    return table(
        ["figure", "measured", "target", "met", "where"],
        [
            (label, f"{value:.3f}", f"{target:.3f}", "yes" if value >= target else "NO", where)
            for label, value, target, where in rows
        ],
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench quantize", description=__doc__)
    parser.add_argument(
        "--cases", nargs="+", default=["*"], help="patterns for names such as 'row 16x4096 bf16'"
    )
    parser.add_argument("--rounds", type=positive, default=7, help="default: %(default)s")
    precompile.add_options(parser, MAX_WORKERS)
    args = parser.parse_args(argv)
    cases = [c for c in all_cases() if any(fnmatch.fnmatch(str(c), p) for p in args.cases)]
    if not cases:
        parser.error(f"no case matches {args.cases}; the ops are {', '.join(OPS)}")
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")

    precompile.run(args, precompile.Peer("torch", _fill_cache), cases)
    precompile.configure_inductor()
    name = torch.cuda.get_device_name()
    results = run(cases, torch.device("cuda"), name, args.rounds)
    print(f"{name}, torch {torch.__version__}. Above 1, ours is faster.")
    print(f"\n{times_table(results)}\n\n{summary_table(results)}")
