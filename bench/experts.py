"""Benchmarks mixture-of-experts layers. The suites are:

serving: a frozen layer with its routing, against DeepGEMM and Humming. A shape is MODEL:TOKENS.
training: both passes of the grouped linear layer, against bf16. A shape is EXPERTSxMxNxK, where M
is the rows of an average expert.
"""

from collections.abc import Callable, Mapping
from types import ModuleType

import torch

import experts_serving
import experts_training
import precompile
import shapes
import timing
from checker import Checker
from command import Parser
from peers import deepgemm
from report import table

SUITES: dict[str, ModuleType] = {"serving": experts_serving, "training": experts_training}
PROFILED_CALLS = 3
KERNEL_NAME_WIDTH = 110


class KernelChecker(Checker):
    """Also prints the kernels of our candidates."""

    def time(
        self, calls: Mapping[str, timing.Call], copies: int, where: object
    ) -> dict[str, float]:
        for name, call in calls.items():
            if name.startswith("fp8"):
                with self.attempt(name, where):
                    print(f"\n{table([f'{name} at {where}', 'µs'], kernel_times(call))}")
        return super().time(calls, copies, where)


def kernel_times(call: Callable[[int], object]) -> list[tuple[str, str]]:
    """The kernels of a warm call, in order. Under PDL one starts before the one before it ends, so
    each is counted from the later of the two."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call(0)
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    rows, previous_end = [], 0.0
    for event in events:
        start, end = max(event.time_range.start, previous_end), event.time_range.end
        rows.append((event.name[:KERNEL_NAME_WIDTH], f"{end - start:.1f}"))
        previous_end = end
    return rows[-(len(rows) // PROFILED_CALLS) :]


def main(argv: list[str]) -> None:
    parser = Parser("experts", __doc__)
    parser.add_suites(list(SUITES))
    parser.add_argument("--kernels", action="store_true", help="print the time of each kernel too")
    precompile.add_options(parser)
    args = parser.parse_args(argv)
    suites = [SUITES[name] for name in parser.suites(args)]
    parser.select(args, [shape for suite in suites for shape in suite.SHAPES])
    checker = parser.start(args)
    if args.kernels:
        checker = KernelChecker(**vars(checker))
    selected = {suite: shapes.select(suite.SHAPES, args.shapes) for suite in suites}
    jobs = experts_serving.jobs(checker, selected.get(experts_serving, []))
    precompile.run(args, precompile.Peer(deepgemm.MODULE, experts_serving.compile_peer), jobs)
    for suite, its_shapes in selected.items():
        if its_shapes:
            print(suite.run(checker, its_shapes), flush=True)
    checker.finish()
