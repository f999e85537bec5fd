"""Results as CSV files and as Markdown tables."""

import csv
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple

from shapes import AnyCase, Shape

Times = dict[Shape, dict[str, float]]
"""Microseconds, by shape and contender."""


def results_dir() -> Path:
    """The folder for CSV files, which exists once this returns."""
    path = Path(os.environ.get("FP8_RESULTS", "results"))
    path.mkdir(parents=True, exist_ok=True)
    return path


def geomean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def worst_first(ratio: float) -> float:
    """A sort key under which a missing figure is the worst of all."""
    return -math.inf if math.isnan(ratio) else ratio


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


class Goal(NamedTuple):
    name: str
    measured: float
    bound: float
    is_ceiling: bool = False

    def row(self) -> list[str]:
        met = self.measured <= self.bound if self.is_ceiling else self.measured >= self.bound
        verdict = "NOT MEASURED" if math.isnan(self.measured) else "met" if met else "MISSED"
        bound = f"{'at most' if self.is_ceiling else 'at least'} {self.bound}"
        return [self.name, f"{self.measured:.3f}", bound, verdict]


def goal_table(goals: Iterable[Goal]) -> str:
    return table(["goal", "measured", "bound", ""], (goal.row() for goal in goals))


class Comparison(NamedTuple):
    """One of our contenders against the fastest of some peers, shape by shape."""

    label: str
    against: str
    ours: str
    peers: tuple[str, ...]
    floor: float | None = None
    """The goal for the geometric mean."""

    def ratio(self, times: Mapping[str, float]) -> float:
        """Above 1, ours is faster. NaN if either side has no time."""
        best = min((times[peer] for peer in self.peers if peer in times), default=math.nan)
        return best / times.get(self.ours, math.nan)


def floor_goals(
    times: Mapping[AnyCase, Mapping[str, float]], comparisons: Iterable[Comparison], where: str = ""
) -> list[Goal]:
    """The goals of those comparisons that have a floor."""
    return [
        Goal(f"{where}{c.label}, against {c.against}", geomean(map(c.ratio, times.values())), floor)
        for c in comparisons
        if times and (floor := c.floor)
    ]


def ratio_table(
    times: Mapping[AnyCase, Mapping[str, float]], comparisons: Iterable[Comparison]
) -> str:
    """Geometric means of speed ratios, over all shapes and by class, and the worst shape."""
    kinds = list(dict.fromkeys(case.kind for case in times))
    if len(kinds) == 1:
        kinds.clear()
    rows = []
    for comparison in comparisons:
        ratios = {case: comparison.ratio(us) for case, us in times.items()}
        groups = [[r for case, r in ratios.items() if case.kind == kind] for kind in kinds]
        means = [f"{geomean(group):.3f}" for group in (ratios.values(), *groups)]
        worst, least = min(ratios.items(), key=lambda item: worst_first(item[1]))
        rows.append([comparison.label, comparison.against, *means, f"{least:.3f} at {worst}"])
    return table(["ours", "against", "all", *kinds, "worst"], rows)


def figure_table(title: str, figures: Mapping[AnyCase, Mapping[str, float]]) -> str:
    """A row for each shape and a column for each contender."""
    names = list(dict.fromkeys(name for row in figures.values() for name in row))
    rows = (
        [case, *(f"{row[name]:.1f}" if name in row else "" for name in names)]
        for case, row in figures.items()
    )
    return table([title, *names], rows)


class TimesFile(Generic[AnyCase]):
    """A CSV file that grows shape by shape, so that a run cut short keeps what it measured."""

    def __init__(self, name: str, device: str) -> None:
        self.path = results_dir() / f"{name}.csv"
        self.device = device
        self.times: dict[AnyCase, dict[str, float]] = {}

    def add(self, case: AnyCase, times: dict[str, float], plans: Mapping[str, str]) -> None:
        axes = case._asdict()
        with self.path.open("a" if self.times else "w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not self.times:
                writer.writerow(("device", *axes, "contender", "us", "plan"))
            writer.writerows(
                (self.device, *axes.values(), name, f"{us:.2f}", plans.get(name, ""))
                for name, us in times.items()
            )
        self.times[case] = times

    def report(
        self, comparisons: Iterable[Comparison], goals: Sequence[Goal], list_times: bool = True
    ) -> str:
        parts = [f"\n{len(self.times)} shapes, in {self.path}"]
        if list_times:
            parts.append(figure_table("µs", self.times))
        parts.append(ratio_table(self.times, comparisons))
        if goals:
            parts.append(goal_table(goals))
        return "\n\n".join(parts)


def read_times(path: Path) -> tuple[str, Times]:
    """The device and the times in a file of the dense race."""
    device, times = "", Times()
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            device = row["device"]
            shape = Shape(*(int(row[axis]) for axis in Shape._fields))
            times.setdefault(shape, {})[row["contender"]] = float(row["us"])
    return device, times
