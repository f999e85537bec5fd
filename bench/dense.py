"""Benchmarks the dense GEMM. The suites run together, on the same operands."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fp8_torch
import planner
import shapes
from checker import Builders, Case, Checker
from command import Parser
from operands import BF16, E4M3, MODES, layer_weights
from peers import torch_modes, tuned_cublaslt
from problem import Activations, Problem
from report import Comparison, Floor, Goal, floor_goals, goal_table

FLOORS = (
    Floor(1.11, "decode"),
    Floor(1.03, "mid"),
    Floor(0.99, "large"),
    Floor(0.9, each=True),
)


class Suite(NamedTuple):
    builders: Callable[[Problem], Builders]
    """The candidates that it adds to our two default ones."""
    comparisons: list[Comparison]


def against_peers(
    prefix: str, label: str, suffix: str = "", floors: tuple[Floor, ...] = ()
) -> list[Comparison]:
    return [
        Comparison(label.format(mode), against, f"{prefix}fp8_{mode}{suffix}", peers, its_floors)
        for mode in MODES
        for against, peers, its_floors in (
            ("tuned cuBLASLt", tuned_cublaslt(mode, prefix), floors),
            ("torch's best mode", torch_modes(mode, prefix), ()),
            (f"torch rowwise, {mode}", (f"{prefix}torch_rowwise_{mode}",), ()),
        )
    ]


def ours(
    problem: Problem, name: str, activations: Activations | None = None, **options: Any
) -> Builders:
    """Our GEMM in each mode, which takes the place of `{}` in the name."""
    return {
        name.format(mode): functools.partial(problem.ours, mode, activations, **options)
        for mode in MODES
    }


def after_quantize(problem: Problem) -> Builders:
    """Every candidate starts with our quantize kernel, so only the GEMM differs."""

    def quantize() -> tuple[torch.Tensor, torch.Tensor]:
        return fp8_torch.quantize(problem.x, granularity="row")

    return (
        problem.peers("chain_", quantize)
        | ours(problem, "chain_fp8_{}", quantize)
        | ours(problem, "chain_fp8_{}_no_pdl", quantize, overlap=False)
    )


def after_torch(problem: Problem) -> Builders:
    """Every candidate starts with PyTorch's cast, which writes the GEMM's input. Like most kernels
    of a model, it does nothing to let the next one start early."""
    values = problem.codes.to(BF16)

    def cast() -> tuple[torch.Tensor, torch.Tensor]:
        return values.to(E4M3), problem.scales

    return problem.peers("cast_", cast) | ours(problem, "cast_fp8_{}", cast)


def cublaslt_backend(problem: Problem) -> Builders:
    gemm = functools.partial(fp8_torch.scaled_mm, backend="cublaslt")
    return problem.torch_modes() | {
        f"fp8_cublaslt_{mode}": functools.partial(problem.candidate, gemm, mode, None, False)
        for mode in MODES
    }


SUITES = {
    "gemm": Suite(Problem.peers, against_peers("", "{}", floors=FLOORS)),
    "no-pdl": Suite(
        lambda problem: problem.peers() | ours(problem, "fp8_{}_no_pdl", overlap=False),
        against_peers("", "{}, PDL off", "_no_pdl"),
    ),
    "after-torch": Suite(after_torch, against_peers("cast_", "PyTorch's cast + {}")),
    "chain": Suite(
        after_quantize,
        against_peers("chain_", "quantize + {}")
        + against_peers("chain_", "quantize + {}, PDL off", "_no_pdl"),
    ),
    "invariant": Suite(
        lambda problem: ours(problem, "fp8_{}_invariant", batch_invariant=True),
        [
            Comparison(f"{m}, batch-invariant", "our default", f"fp8_{m}_invariant", (f"fp8_{m}",))
            for m in MODES
        ],
    ),
    "planner": Suite(planner.builders, planner.COMPARISONS),
    "backend": Suite(
        cublaslt_backend,
        [
            Comparison(
                f"cuBLASLt back end, {mode}",
                f"torch tensorwise, {mode}",
                f"fp8_cublaslt_{mode}",
                (f"torch_tensorwise_{mode}",),
                (Floor(0.97),),
            )
            for mode in MODES
        ],
    ),
}


def run(checker: Checker, sets: dict[str, list[shapes.Shape]], suites: list[Suite]) -> None:
    """Prints a table for each set of shapes as it finishes, and at the end the goals of all."""

    def prepare(shape: shapes.Shape, device: torch.device) -> Case:
        problem = Problem(shape.m, layer_weights(shape.n, shape.k, device))
        builders = ours(problem, "fp8_{}")
        for suite in suites:
            builders |= suite.builders(problem)
        return Case(builders, len(problem.weights.cold))

    comparisons = [comparison for suite in suites for comparison in suite.comparisons]
    goals: list[Goal] = []
    for name, selected in sets.items():
        if selected:
            results = checker.series(f"dense-{name}", selected, prepare)
            print(results.report(comparisons, [], list_times=False), flush=True)
            goals += floor_goals(results.times, comparisons, f"{name} shapes: ")
    if goals:
        print(f"\n{goal_table(goals)}")


def main(argv: list[str]) -> None:
    parser = Parser("dense", __doc__)
    parser.add_argument(
        "--sets",
        nargs="+",
        choices=("main", "held-out", "random"),
        default=["main", "random"],
        help="default: main random",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random set (%(default)s)")
    parser.add_suites(list(SUITES), {"no-overlap": "no-pdl"})
    parser.set_defaults(rounds=13, round_us=3000)
    args = parser.parse_args(argv)
    members = {
        "main": shapes.MAIN,
        "held-out": shapes.HELD_OUT,
        "random": shapes.random_layers(args.seed),
    }
    parser.select(args, [shape for name in args.sets for shape in members[name]])
    sets = {name: shapes.select(members[name], args.shapes) for name in args.sets}
    checker = parser.start(args)
    run(checker, sets, [SUITES[name] for name in parser.suites(args)])
    checker.finish()
