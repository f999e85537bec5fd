"""Races the 2:4 sparse GEMM and its compressor against torchao, cuSPARSELt and dense cuBLASLt."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

import fp8_torch
import shapes
from command import Parser
from operands import MODES, cold, normal, quantize_rows
from peers import cublaslt_best
from referee import Heat, Referee, check
from report import Comparison, Goal, Times, geomean, goal_table, table, worst_first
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


def gemm_goals(times: Times) -> list[Goal]:
    torchao, cusparselt, sparse, dense = comparisons("fast", "fp8_fast", "fast")
    large = [us for shape, us in times.items() if shape.kind == "large"]
    worst = min(map(sparse.ratio, times.values()), key=worst_first)
    goals = [
        Goal("fast, untuned, against torchao", geomean(map(torchao.ratio, times.values())), 1.15),
        Goal("against tuned cuSPARSELt", geomean(map(cusparselt.ratio, times.values())), 1.0),
        Goal("worst against the faster of them", worst, 0.85),
    ]
    if large:
        goals.append(Goal("large, against dense cuBLASLt", geomean(map(dense.ratio, large)), 1.35))
    return goals


def race_gemms(referee: Referee, selected: list[Shape], tune: bool) -> str:
    def prepare(shape: Shape, device: torch.device) -> Heat:
        problem = SparseProblem(shape, device)
        contenders = {f"fp8_{mode}": problem.ours(mode) for mode in MODES}
        contenders["fp8_fast_no_overlap"] = problem.ours("fast", overlap=False)
        if tune:
            contenders["fp8_fast_tuned"] = problem.tuned("fast")
        return Heat(contenders | problem.peers(), problem.weights.copies)

    results = referee.series("sparse", selected, prepare)
    rows = [row for mode in MODES for row in comparisons(mode, f"fp8_{mode}", mode)]
    rows += comparisons("fast, overlap off", "fp8_fast_no_overlap", "fast")
    if tune:
        rows += comparisons("fast, autotuned", "fp8_fast_tuned", "fast")
    return results.report(rows, gemm_goals(results.times))


def race_compressors(referee: Referee, n: int, k: int) -> str:
    """torchao's checks nothing, so it races the form that does not check and the one that does.

    The check synchronizes, so that pair is timed from the host, with a wait after each call.
    """
    codes, scales = quantize_rows(fp8_torch.sparse_prune(normal(referee.device, n, k)))
    cold_codes = cold(codes)
    x, x_scales = quantize_rows(normal(referee.device, 16, k))
    expected = x.float() @ codes.float().T * x_scales * scales.T

    def ours(index: int, prune: bool) -> fp8_torch.SparseWeight:
        return fp8_torch.sparse_compress(cold_codes[index], scales, prune=prune)

    def theirs(index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torchao_compress(cold_codes[index])

    pruning, checked = (functools.partial(ours, prune=prune) for prune in (True, False))
    for name, weight in (("pruning", pruning(0)), ("checked", checked(0))):
        with referee.attempt(f"our {name} compressor", f"{n}x{k}"):
            check(fp8_torch.sparse_linear(x, x_scales, weight), expected)
    with referee.attempt("torchao's compressor", f"{n}x{k}"):
        check(torchao_linear(x, x_scales, theirs(0), scales), expected)

    copies = len(cold_codes)
    host = time_from_host({"pruning": pruning, "checked": checked, "torchao": theirs}, copies)
    graph = referee.time({"pruning": pruning, "torchao": theirs}, copies)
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
    parser = Parser("sparse", __doc__)
    parser.add_argument("--races", nargs="+", choices=races, default=races)
    parser.add_argument("--no-tune", action="store_true", help="leave out the autotuned contender")
    args = parser.parse_args(argv)
    selected = parser.select(args, shapes.MAIN)
    referee = parser.start(args)
    if "gemm" in args.races:
        print(race_gemms(referee, selected, not args.no_tune))
    if "compress" in args.races:
        print(race_compressors(referee, *COMPRESSED))
    referee.finish()
