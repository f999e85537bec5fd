"""Races the 2:4 sparse GEMM and its compressor against torchao, cuSPARSELt and dense cuBLASLt."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import fp8_torch
import shapes
import timing
from peers import cublaslt_best
from problem import BF16, MODES, check, quantize_rows
from report import Comparison, Times, TimesFile, geomean, ratio_table, table
from shapes import Shape
from sparse_problem import SparseProblem, torchao_compress, torchao_linear

SPARSE_PEERS = ("torchao", "cusparselt")
COMPRESSED = (4096, 4096)
HOST_TIMED_CALLS = 101


def comparisons(label: str, ours: str, mode: str) -> list[Comparison]:
    return [
        Comparison(label, "torchao", ours, ("torchao",)),
        Comparison(label, "tuned cuSPARSELt", ours, ("cusparselt",)),
        Comparison(label, "the faster sparse peer", ours, SPARSE_PEERS),
        Comparison(label, "dense cuBLASLt's best", ours, cublaslt_best(mode)),
    ]


class Goal(NamedTuple):
    name: str
    measured: float
    bound: float
    is_ceiling: bool = False

    def row(self) -> list[str]:
        met = self.measured <= self.bound if self.is_ceiling else self.measured >= self.bound
        bound = f"{'at most' if self.is_ceiling else 'at least'} {self.bound}"
        return [self.name, f"{self.measured:.3f}", bound, "met" if met else "MISSED"]


def goal_table(goals: list[Goal]) -> str:
    return table(["goal", "measured", "bound", ""], (goal.row() for goal in goals))


def gemm_goals(times: Times) -> list[Goal]:
    torchao, cusparselt, sparse, dense = comparisons("fast", "fp8_fast", "fast")
    large = [us for shape, us in times.items() if shape.size_class == "large"]
    goals = [
        Goal("fast, untuned, against torchao", geomean(map(torchao.ratio, times.values())), 1.15),
        Goal("against tuned cuSPARSELt", geomean(map(cusparselt.ratio, times.values())), 1.0),
        Goal("worst against the faster of them", min(map(sparse.ratio, times.values())), 0.85),
    ]
    if large:
        goals.append(Goal("large, against dense cuBLASLt", geomean(map(dense.ratio, large)), 1.35))
    return goals


class Race:
    def __init__(self, device: torch.device, rounds: int, round_us: float) -> None:
        self.device, self.rounds, self.round_us = device, rounds, round_us
        self.faults: list[str] = []
        """The wrong results. They fail the race once it has run, so that one run shows them all."""

    def check(self, name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
        try:
            check(name, result, expected)
        except SystemExit as fault:
            print(fault, file=sys.stderr)
            self.faults.append(name)

    def gemms(self, selected: list[Shape], tune: bool, gpu: str) -> str:
        results = TimesFile("sparse", gpu)
        for shape in selected:
            problem = SparseProblem(shape, self.device)
            entries = {f"fp8_{mode}": problem.ours(mode) for mode in MODES}
            entries["fp8_fast_no_overlap"] = problem.ours("fast", overlap=False)
            if tune:
                entries["fp8_fast_tuned"] = problem.tuned("fast")
            entries |= problem.peers()
            for name, entry in entries.items():
                self.check(f"{name} {entry.plan} at {shape}", entry.call(0), entry.expected)
            calls = {name: entry.call for name, entry in entries.items()}
            times = timing.race(calls, problem.weights.copies, self.rounds, self.round_us)
            results.add(shape, times, {name: entry.plan for name, entry in entries.items()})
            if len(results.times) == 1:
                print("m,n,k", *times, sep=",")
            print(*shape, *(f"{us:.1f}" for us in times.values()), sep=",")

        rows = [row for mode in MODES for row in comparisons(mode, f"fp8_{mode}", mode)]
        rows += comparisons("fast, overlap off", "fp8_fast_no_overlap", "fast")
        if tune:
            rows += comparisons("fast, autotuned", "fp8_fast_tuned", "fast")
        return (
            f"\n{len(selected)} shapes, in {results.path}\n\n{ratio_table(results.times, rows)}\n\n"
            f"{goal_table(gemm_goals(results.times))}"
        )

    def compressors(self, n: int, k: int) -> str:
        """torchao's checks nothing, so it races the form that does not check and the one that does.

        The check synchronizes, so that pair is timed from the host, with a wait after each call.
        """
        codes, scales = quantize_rows(fp8_torch.sparse_prune(self._normal(n, k)))
        cold = [codes.clone() for _ in range(timing.copies(n * k))]
        x, x_scales = quantize_rows(self._normal(16, k))
        expected = x.float() @ codes.float().T * x_scales * scales.T

        def ours(index: int, prune: bool) -> fp8_torch.SparseWeight:
            return fp8_torch.sparse_compress(cold[index], scales, prune=prune)

        def theirs(index: int) -> tuple[torch.Tensor, torch.Tensor]:
            return torchao_compress(cold[index])

        pruning, checked = (functools.partial(ours, prune=prune) for prune in (True, False))
        for name, weight in (("pruning", pruning(0)), ("checked", checked(0))):
            product = fp8_torch.sparse_linear(x, x_scales, weight)
            self.check(f"our {name} compressor", product, expected)
        self.check("torchao's compressor", torchao_linear(x, x_scales, theirs(0), scales), expected)

        host = time_from_host(
            {"pruning": pruning, "checked": checked, "torchao": theirs}, len(cold)
        )
        graph = timing.race({"pruning": pruning, "torchao": theirs}, len(cold), self.rounds)
        times = table(
            [f"compress {n}x{k}, in µs", "in a graph", "from the host"],
            [[c, f"{graph[c]:.1f}" if c in graph else "", f"{us:.1f}"] for c, us in host.items()],
        )
        size = (weight.packed.nbytes + scales.nbytes) / codes.nbytes
        goals = [
            Goal("bytes with scales, of the dense codes'", size, 0.63, True),
            Goal("pruning time, of torchao's", graph["pruning"] / graph["torchao"], 0.5, True),
            Goal("checked time, of torchao's", host["checked"] / host["torchao"], 0.5, True),
        ]
        return f"\n{times}\n\n{goal_table(goals)}"

    def _normal(self, rows: int, cols: int) -> torch.Tensor:
        return torch.randn(rows, cols, device=self.device, dtype=BF16)


def time_from_host(calls: dict[str, Callable[[int], object]], copies: int) -> dict[str, float]:
    """Median microseconds from a call's start to the end of its work, the contenders in turn."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    torch.cuda.synchronize()
    for turn, name in enumerate(list(calls) * HOST_TIMED_CALLS):
        start = time.perf_counter()
        calls[name](turn % copies)
        torch.cuda.synchronize()
        samples[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def main(argv: list[str]) -> None:
    races = ["gemm", "compress"]
    parser = argparse.ArgumentParser(prog="bench sparse", description=__doc__)
    parser.add_argument("--races", nargs="+", choices=races, default=races)
    parser.add_argument("--shapes", default="*", help=shapes.FILTER_HELP)
    parser.add_argument("--no-tune", action="store_true", help="leave out the autotuned contender")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument(
        "--round-us", type=float, default=3000, help="a contender's time in a round (%(default)s)"
    )
    args = parser.parse_args(argv)
    selected = shapes.select(shapes.MAIN, args.shapes)
    if not selected:
        parser.error(f"no shape matches {args.shapes!r}; give {shapes.FILTER_HELP}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but it is {args.rounds}")
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")

    gpu, race = torch.cuda.get_device_name(), Race(torch.device("cuda"), args.rounds, args.round_us)
    print(f"{gpu}, torch {torch.__version__}. Times are in µs. Above 1, ours is faster.")
    torch.manual_seed(0)
    if "gemm" in args.races:
        print(race.gemms(selected, not args.no_tune, gpu))
    if "compress" in args.races:
        print(race.compressors(*COMPRESSED))
    if race.faults:
        sys.exit(f"error: these figures are void, for wrong results of {', '.join(race.faults)}")
