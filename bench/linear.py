"""Benchmarks Float8Linear against bf16 and compiled torchao: forward and backward, with all the
quantizing, in time and in peak memory."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import torch

import fp8_torch
import precompile
import shapes
import timing
from checker import Checker, with_progress
from command import Parser
from linear_problem import Layer, LinearProblem
from report import Comparison, Floor, Goal, TimesFile, figure_table, floor_goals, worst_first
from shapes import Shape

HEADLINE = Shape(16384, 8192, 8192)
HEADLINE_FLOORS = {"tensorwise": 1.5, "blockwise": 1.45}
SHAPES = [HEADLINE, Shape(4096, 4096, 4096), *shapes.grid(shapes.LLAMA_8B, (8192,))]
TORCHAO_RECIPES: Final = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
# torchao's recipes accumulate fast in the forward pass, so ours do the same.
RECIPES: dict[str, fp8_torch.Recipe] = {
    **{name: fp8_torch.Recipe(name, fast_accum=True) for name in TORCHAO_RECIPES},
    "blockwise": fp8_torch.Recipe("blockwise"),
    "tensorwise_precise": fp8_torch.Recipe("tensorwise"),
    "tensorwise_high_precision_input": fp8_torch.Recipe(
        "tensorwise", fast_accum=True, save_quantized_input=False
    ),
    "rowwise_high_precision_input": fp8_torch.Recipe(
        "rowwise", fast_accum=True, save_quantized_input=False
    ),
}
TORCHAO_FLOORS = {"tensorwise": (Floor(1.0),), "rowwise": (Floor(1.1),)}
# A round has room for only one step of a large shape, and throttling moves that by about 5%.
ROUNDS = 27
# Each holds a few gigabytes of the GPU's memory.
MAX_WORKERS = 9
MIB = 1 << 20

Figures = Mapping[Shape, Mapping[str, float]]


def against_bf16(recipe: str) -> Comparison:
    return Comparison(recipe, "bf16", f"fp8_{recipe}", ("bf16",))


def against_torchao(recipe: str) -> Comparison:
    peer = f"torchao_{recipe}"
    return Comparison(recipe, "torchao", f"fp8_{recipe}", (peer,), TORCHAO_FLOORS.get(recipe, ()))


def goals(times: Figures, peaks: Figures, peers: Sequence[Comparison]) -> list[Goal]:
    found = []
    if HEADLINE in times:
        for recipe, floor in HEADLINE_FLOORS.items():
            speed = against_bf16(recipe).ratio(times[HEADLINE])
            found.append(Goal(f"{recipe} at {HEADLINE}, against bf16", speed, floor))
    found += floor_goals(times, peers)
    for peer in peers:
        share = 1 / min(map(peer.ratio, peaks.values()), key=worst_first, default=math.nan)
        found.append(
            Goal(f"{peer.label}, highest peak memory as a share of torchao's", share, 1.0, True)
        )
    return found


def measure(
    checker: Checker, shape: Shape, peer_recipes: Sequence[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds and peak mebibytes, by candidate."""
    problem = LinearProblem(shape, checker.device)
    builders: dict[str, Callable[[], Layer]] = {"bf16": lambda: problem.bf16}
    builders |= {f"fp8_{name}": functools.partial(problem.ours, r) for name, r in RECIPES.items()}
    builders |= {f"torchao_{r}": functools.partial(problem.torchao, r) for r in peer_recipes}
    steps, peaks = {}, {}
    for name in filter(checker.wants, builders):
        with checker.attempt(name, shape):
            layer = builders[name]()
            problem.check(layer)
            peaks[name] = problem.peak_bytes(layer) / MIB
            steps[name] = functools.partial(problem.step, layer)
    # One copy will do, since a step moves several times the size of L2.
    return checker.time(steps, 1, shape), peaks


def run(checker: Checker, selected: list[Shape], peer_recipes: Sequence[str]) -> str:
    results: TimesFile[Shape] = TimesFile("linear", checker.device_name)
    peaks = {}
    # Autograd ties a parameter to the stream of its first use, and a capture cannot cross streams.
    with timing.on_capture_stream():
        for shape in with_progress(selected):
            times, peaks[shape] = measure(checker, shape, peer_recipes)
            results.add(shape, times, {})
    peers = [against_torchao(recipe) for recipe in peer_recipes]
    comparisons = [*map(against_bf16, RECIPES), *peers]
    report = results.report(comparisons, goals(results.times, peaks, peers))
    return f"\n{figure_table('peak MiB', peaks)}\n{report}"


def compile_peer(job: tuple[Shape, str]) -> None:
    precompile.configure_inductor()
    shape, recipe = job
    problem = LinearProblem(shape, torch.device("cuda"))
    problem.step(problem.torchao(recipe))


def main(argv: list[str]) -> None:
    parser = Parser("linear", __doc__)
    parser.add_argument(
        "--torchao",
        nargs="*",
        choices=TORCHAO_RECIPES,
        default=TORCHAO_RECIPES,
        help="the peer's recipes, each of which is compiled for each shape (default: all)",
    )
    parser.set_defaults(rounds=ROUNDS)
    precompile.add_options(parser, MAX_WORKERS)
    args = parser.parse_args(argv)
    selected = parser.select(args, SHAPES)
    checker = parser.start(args)
    jobs = [(shape, recipe) for recipe in args.torchao for shape in selected]
    precompile.run(args, precompile.Peer("torchao", compile_peer), jobs)
    precompile.configure_inductor()
    print(run(checker, selected, args.torchao))
    checker.finish()
