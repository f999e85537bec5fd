"""The planner's choice against the autotuner's."""

import functools
from typing import Any, Protocol

import fp8_torch
from checker import Builders, Candidate
from operands import MODES
from report import Comparison

COMPARISONS = [
    Comparison(f"{mode}, as planned", "autotuned", f"fp8_{mode}", (f"fp8_{mode}_tuned",))
    for mode in MODES
]


class Tunable(Protocol):
    """A dense or a sparse problem."""

    def plans(self, mode: str) -> list[str]: ...

    def ours(self, mode: str, *, plan: Any = ...) -> Candidate: ...


def builders(problem: Tunable) -> Builders:
    return {f"fp8_{mode}_tuned": functools.partial(autotuned, problem, mode) for mode in MODES}


def autotuned(problem: Tunable, mode: str) -> Candidate:
    """The autotuner's choice. It is timed afresh, since the time that made it win is biased."""
    try:
        with fp8_torch.autotune():
            problem.ours(mode).call(0)
        plan = problem.plans(mode)[0]
    finally:
        # Every other candidate must get the planner's choice.
        fp8_torch.reset_autotune()
    return problem.ours(mode, plan=plan)
