"""Side-by-side GPU timing: CUDA graph replays, cold operands, shuffled rounds, medians."""

import functools
import random
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

COLD_BYTES = 200 << 20  # four times an H100's L2
MAX_COPIES = 64
# The memory of finished graphs comes back only by emptying PyTorch's cache, which is slow.
MAX_CACHED_BYTES = 24 << 30

Call = Callable[[int], object]
"""A candidate. It takes the index of the call, to pick its copy of an operand."""
Guard = Callable[[str], AbstractContextManager[object]]
"""Surrounds the capture of the named candidate. If it suppresses an error, it is not timed."""

_shuffler = random.Random(0)


def copies(nbytes: int) -> int:
    """How many copies of an operand to rotate through so that none is still in L2."""
    return max(2, min(MAX_COPIES, -(-COLD_BYTES // nbytes)))


def measure(
    candidates: Mapping[str, Call],
    calls: int,
    rounds: int = 7,
    round_us: float = 4000,
    guard: Guard = nullcontext,
) -> dict[str, float]:
    """Median microseconds a call. In each round, each candidate runs for about `round_us`."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MAX_CACHED_BYTES:
        torch.cuda.empty_cache()
    runners = _capture(candidates, calls, guard)
    _run_round(runners)  # a graph's first replay uploads it
    for runner, us in zip(runners, _run_round(runners), strict=True):
        runner.replays = max(1, round(round_us / us))

    samples: dict[str, list[float]] = {runner.name: [] for runner in runners}
    for _ in range(rounds):
        # The card throttles on power, so a kernel runs slower after one that draws more.
        _shuffler.shuffle(runners)
        for runner, us in zip(runners, _run_round(runners), strict=True):
            samples[runner.name].append(us / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def on_capture_stream() -> AbstractContextManager[None]:
    """Makes current the stream that `measure` captures on."""
    return torch.cuda.stream(_capture_stream())


@dataclass
class _Runner:
    name: str
    graph: torch.cuda.CUDAGraph
    replays: int = 1


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(candidates: Mapping[str, Call], calls: int, guard: Guard) -> list[_Runner]:
    """Avoids `torch.cuda.graph`, which empties the cache and so takes longer than the timing."""
    runners = []
    # The graphs run one at a time and nobody reads their results, so they can share memory.
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with on_capture_stream():
        for name, call in candidates.items():
            with guard(name):
                call(0)  # loads kernels, and sets up this stream's cuBLASLt workspace
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool)
                try:
                    for index in range(calls):
                        call(index)
                finally:
                    graph.capture_end()
                runners.append(_Runner(name, graph))
    torch.cuda.synchronize()
    return runners


def _run_round(runners: Iterable[_Runner]) -> list[float]:
    """The microseconds of one replay of each. It waits only at the end, so the GPU never idles."""
    spans = []
    for runner in runners:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(runner.replays):
            runner.graph.replay()
        end.record()
        spans.append((start, end, runner.replays))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 / replays for start, end, replays in spans]
