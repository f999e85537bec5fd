"""The planner's choice against the autotuner's."""

import fp8_torch
from operands import MODES
from problem import Problem
from referee import Contender
from report import Comparison

COMPARISONS = [
    Comparison(f"{mode}, as planned", "autotuned", f"fp8_{mode}", (f"fp8_{mode}_tuned",))
    for mode in MODES
]


def contenders(problem: Problem) -> dict[str, Contender]:
    """The autotuner's choices. They race afresh, so that its own timings flatter none."""
    return {f"fp8_{mode}_tuned": problem.ours(mode, plan=_tune(problem, mode)) for mode in MODES}


def _tune(problem: Problem, mode: str) -> str:
    try:
        with fp8_torch.autotune():
            problem.ours(mode).call(0)
        return problem.plans(mode)[0]
    finally:
        # Every other contender must get the planner's choice.
        fp8_torch.reset_autotune()
