"""The planner's choice against the plan that measures fastest."""

from problem import MODES, Contender, Problem
from report import Comparison

CANDIDATES = 8

COMPARISONS = [
    Comparison(
        f"{mode}, as planned",
        f"the fastest of {CANDIDATES} plans",
        f"fp8_{mode}",
        (f"fp8_{mode}_tuned",),
    )
    for mode in MODES
]


def contenders(problem: Problem) -> dict[str, Contender]:
    """The winners of a short heat. They race afresh, so that a lucky heat flatters none."""
    return {f"fp8_{mode}_tuned": _fastest(problem, mode) for mode in MODES}


def _fastest(problem: Problem, mode: str) -> Contender:
    heat = {plan: problem.ours(mode, plan=plan) for plan in problem.plans(mode)[:CANDIDATES]}
    times = problem.race(heat, rounds=3, round_us=500)
    return heat[min(times, key=times.__getitem__)]
