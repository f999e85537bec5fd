"""Races the dense GEMM. The races run in one pass, sharing each shape's operands and rounds."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import fp8_torch
import planner
import shapes
from command import Parser
from operands import MODES
from peers import cublaslt_best
from problem import Problem
from referee import Contender, Heat, Referee
from report import Comparison, floor_goals


class Race(NamedTuple):
    contenders: Callable[[Problem], dict[str, Contender]]
    comparisons: list[Comparison]


def against_peers(prefix: str, label: str, suffix: str = "") -> list[Comparison]:
    return [
        Comparison(label.format(mode), against, f"{prefix}fp8_{mode}{suffix}", peers)
        for mode in MODES
        for against, peers in (
            ("cuBLASLt's best", cublaslt_best(mode, prefix)),
            (f"torch rowwise, {mode}", (f"{prefix}torch_rowwise_{mode}",)),
        )
    ]


def option_contenders(suffix: str, **options: bool) -> Callable[[Problem], dict[str, Contender]]:
    return lambda problem: {f"fp8_{m}{suffix}": problem.ours(m, None, **options) for m in MODES}


def chain_contenders(problem: Problem) -> dict[str, Contender]:
    """Quantize, then multiply. Every chain starts with our quantize, so only the GEMM differs."""

    def quantize() -> tuple[torch.Tensor, torch.Tensor]:
        return fp8_torch.quantize(problem.x, granularity="row")

    return problem.peers("chain_", quantize) | {
        f"chain_fp8_{mode}{suffix}": problem.ours(mode, quantize, overlap=overlap)
        for mode in MODES
        for suffix, overlap in (("", True), ("_no_overlap", False))
    }


def backend_contenders(problem: Problem) -> dict[str, Contender]:
    gemm = functools.partial(fp8_torch.scaled_mm, backend="cublaslt")
    return problem.peers() | {
        f"fp8_cublaslt_{mode}": problem.contender(gemm, mode, None, rowwise=False) for mode in MODES
    }


RACES = {
    "gemm": Race(Problem.peers, against_peers("", "{}")),
    "no-overlap": Race(
        lambda problem: problem.peers() | option_contenders("_no_overlap", overlap=False)(problem),
        against_peers("", "{}, overlap off", "_no_overlap"),
    ),
    "chain": Race(
        chain_contenders,
        against_peers("chain_", "quantize + {}")
        + against_peers("chain_", "quantize + {}, overlap off", "_no_overlap"),
    ),
    "invariant": Race(
        option_contenders("_invariant", batch_invariant=True),
        [
            Comparison(f"{m}, batch-invariant", "our default", f"fp8_{m}_invariant", (f"fp8_{m}",))
            for m in MODES
        ],
    ),
    "planner": Race(planner.contenders, planner.COMPARISONS),
    "backend": Race(
        backend_contenders,
        [
            Comparison(
                f"cuBLASLt back end, {mode}",
                f"torch tensorwise, {mode}",
                f"fp8_cublaslt_{mode}",
                (f"torch_tensorwise_{mode}",),
                floor=0.97,
            )
            for mode in MODES
        ],
    ),
}

# Each set of shapes, and the races that it runs unless others are named.
SETS = {"main": (shapes.MAIN, list(RACES)), "held-out": (shapes.HELD_OUT, ["gemm", "planner"])}


def run(referee: Referee, name: str, selected: list[shapes.Shape], races: list[Race]) -> str:
    def prepare(shape: shapes.Shape, device: torch.device) -> Heat:
        problem = Problem(shape, device)
        contenders = {f"fp8_{mode}": problem.ours(mode) for mode in MODES}
        for race in races:
            contenders |= race.contenders(problem)
        return Heat(contenders, len(problem.weights.cold))

    results = referee.series(f"dense-{name}", selected, prepare)
    comparisons = [comparison for race in races for comparison in race.comparisons]
    return results.report(comparisons, floor_goals(results.times, comparisons), list_times=False)


def main(argv: list[str]) -> None:
    parser = Parser("dense", __doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--races", nargs="+", choices=RACES, help="default: all that suit a set")
    args = parser.parse_args(argv)
    wanted = parser.select(args, [shape for name in args.sets for shape in SETS[name][0]])
    referee = parser.start(args)
    for name in args.sets:
        members, default_races = SETS[name]
        if selected := [shape for shape in members if shape in wanted]:
            races = [RACES[race] for race in args.races or default_races]
            print(run(referee, name, selected, races))
    referee.finish()
