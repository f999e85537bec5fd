"""Benchmarks the 2:4 sparse GEMM and its compressor.

The suite `dense` compares the GEMM with dense cuBLASLt. `gemm` adds torchao and cuSPARSELt, whose
search for an algorithm is slow. `compress` compares the compressor with torchao's.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

import fp8_torch
import planner
import shapes
from checker import Builders, Case, Checker, check
from command import Parser
from operands import MODES, cold, normal, quantize_rows
from peers import torchao, tuned_cublaslt
from report import Comparison, Floor, Goal, floor_goals, goal_table, table
from shapes import Shape
from sparse_problem import SparseProblem

DENSE_FLOORS = {"fp8_fast": (Floor(1.36, "large"),), "fp8_precise": (Floor(1.2, "large"),)}
COMPRESSED = (4096, 4096)
HOST_TIMED_CALLS = 101


def against_dense(label: str, ours: str) -> Comparison:
    """Each of our modes is held against cuBLASLt's fastest, fast accumulation included."""
    floors = DENSE_FLOORS.get(ours, ())
    return Comparison(
        f"sparse {label}", "dense tuned cuBLASLt", ours, tuned_cublaslt("fast"), floors
    )


def against_sparse(label: str, ours: str) -> list[Comparison]:
    return [
        Comparison(f"sparse {label}", against, ours, peers, (floor,) if ours == "fp8_fast" else ())
        for against, peers, floor in (
            ("torchao", ("torchao",), Floor(1.15)),
            ("tuned cuSPARSELt", ("cusparselt",), Floor(1.0)),
            ("the faster sparse peer", ("torchao", "cusparselt"), Floor(0.85, each=True)),
        )
    ]


def run_gemms(checker: Checker, selected: list[Shape], sparse_peers: bool, tune: bool) -> str:
    labels = {f"fp8_{mode}": mode for mode in MODES}
    if sparse_peers:
        labels["fp8_fast_no_pdl"] = "fast, PDL off"
    if tune:
        labels["fp8_fast_tuned"] = "fast, autotuned"

    def prepare(shape: Shape, device: torch.device) -> Case:
        problem = SparseProblem(shape, device)
        builders: Builders = {f"fp8_{m}": functools.partial(problem.ours, m) for m in MODES}
        if sparse_peers:
            builders["fp8_fast_no_pdl"] = functools.partial(problem.ours, "fast", overlap=False)
            builders |= {"torchao": problem.torchao, "cusparselt": problem.cusparselt}
        if tune:
            builders["fp8_fast_tuned"] = functools.partial(planner.autotuned, problem, "fast")
        return Case(builders | problem.dense.peers(), problem.weights.copies)

    results = checker.series("sparse", selected, prepare)
    comparisons = []
    for ours, label in labels.items():
        comparisons.append(against_dense(label, ours))
        comparisons += against_sparse(label, ours) if sparse_peers else []
    return results.report(comparisons, floor_goals(results.times, comparisons))


def run_compressors(checker: Checker, n: int, k: int) -> str:
    """torchao's does not check the pattern, so it is compared with ours both with and without.

    The check synchronizes, so all are also timed from the host, with a wait after each call.
    """
    codes, scales = quantize_rows(fp8_torch.sparse_prune(normal(checker.device, n, k)))
    cold_codes = cold(codes)
    x, x_scales = quantize_rows(normal(checker.device, 16, k))
    expected = x.float() @ codes.float().T * x_scales * scales.T

    def ours(index: int, prune: bool) -> fp8_torch.SparseWeight:
        return fp8_torch.sparse_compress(cold_codes[index], scales, prune=prune)

    def theirs(index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torchao.compress(cold_codes[index])

    pruning, checked = (functools.partial(ours, prune=prune) for prune in (True, False))
    for name, weight in (("pruning", pruning(0)), ("checked", checked(0))):
        with checker.attempt(f"our {name} compressor", f"{n}x{k}"):
            check(fp8_torch.sparse_linear(x, x_scales, weight), expected)
    peer = {}
    with checker.attempt("torchao's compressor", f"{n}x{k}"):
        check(torchao.linear(x, x_scales, theirs(0), scales), expected)
        peer["torchao"] = theirs

    copies = len(cold_codes)
    host = time_from_host({"pruning": pruning, "checked": checked, **peer}, copies)
    graph = checker.time({"pruning": pruning, **peer}, copies, f"{n}x{k}")
    times = table(
        [f"compress {n}x{k}, in µs", "in a graph", "from the host"],
        [[c, f"{graph[c]:.1f}" if c in graph else "", f"{us:.1f}"] for c, us in host.items()],
    )
    size = (weight.packed.nbytes + scales.nbytes) / codes.nbytes
    pruning_share = graph.get("pruning", math.nan) / graph.get("torchao", math.nan)
    checked_share = host["checked"] / host.get("torchao", math.nan)
    goals = [
        Goal("bytes with scales, as a share of the dense codes'", size, 0.63, True),
        Goal("pruning time, as a share of torchao's", pruning_share, 0.5, True),
        Goal("checked time, as a share of torchao's", checked_share, 0.5, True),
    ]
    return f"\n{times}\n\n{goal_table(goals)}"


def time_from_host(calls: dict[str, Callable[[int], object]], copies: int) -> dict[str, float]:
    """Median microseconds from a call's start to the end of its work, the candidates in turn."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    torch.cuda.synchronize()
    for turn, name in enumerate(list(calls) * HOST_TIMED_CALLS):
        start = time.perf_counter()
        calls[name](turn % copies)
        torch.cuda.synchronize()
        samples[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def main(argv: list[str]) -> None:
    parser = Parser("sparse", __doc__)
    parser.add_suites(["dense", "gemm", "compress"])
    parser.add_argument("--no-tune", action="store_true", help="leave the autotuner out of `gemm`")
    parser.set_defaults(rounds=7)
    args = parser.parse_args(argv)
    selected = parser.select(args, shapes.MAIN)
    checker = parser.start(args)
    suites = parser.suites(args)
    if (sparse_peers := "gemm" in suites) or "dense" in suites:
        print(run_gemms(checker, selected, sparse_peers, sparse_peers and not args.no_tune))
    if "compress" in suites:
        print(run_compressors(checker, *COMPRESSED))
    checker.finish()
