"""Races the dense GEMM. The races run in one pass, sharing each shape's operands and rounds."""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

import fp8_torch
import planner
import shapes
from peers import cublaslt_best
from problem import MODES, Contender, Problem
from report import Comparison, TimesFile, ratio_table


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
}

# Each set of shapes, and the races that it runs unless others are named.
SETS = {"main": (shapes.MAIN, list(RACES)), "held-out": (shapes.HELD_OUT, ["gemm", "planner"])}


def run(
    selected: list[shapes.Shape],
    races: list[Race],
    results: TimesFile,
    device: torch.device,
    rounds: int,
    round_us: float,
) -> str:
    """Fills `results`, and returns the table of ratios."""
    torch.manual_seed(0)
    for done, shape in enumerate(selected):
        if sys.stderr.isatty():
            print(f"{done}/{len(selected)} {shape!s:20}", end="\r", file=sys.stderr)
        problem = Problem(shape, device)
        contenders = {f"fp8_{mode}": problem.ours(mode) for mode in MODES}
        for race in races:
            contenders |= race.contenders(problem)
        plans = {name: contender.plan for name, contender in contenders.items()}
        results.add(shape, problem.race(contenders, rounds, round_us), plans)
    return ratio_table(results.times, (c for race in races for c in race.comparisons))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench dense", description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--races", nargs="+", choices=RACES, help="default: all that suit a set")
    parser.add_argument("--shapes", default="*", help=shapes.FILTER_HELP)
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument(
        "--round-us", type=float, default=3000, help="a contender's time in a round (%(default)s)"
    )
    args = parser.parse_args(argv)
    selections = {name: shapes.select(SETS[name][0], args.shapes) for name in args.sets}
    if not any(selections.values()):
        parser.error(f"no shape matches {args.shapes!r}; give {shapes.FILTER_HELP}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but it is {args.rounds}")
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")

    device = torch.device("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Above 1, ours is faster.")
    for name, selected in selections.items():
        if selected:
            races = [RACES[race] for race in args.races or SETS[name][1]]
            results = TimesFile(f"dense-{name}", torch.cuda.get_device_name())
            ratios = run(selected, races, results, device, args.rounds, args.round_us)
            print(f"\n{len(selected)} {name} shapes, in {results.path}\n\n{ratios}")
