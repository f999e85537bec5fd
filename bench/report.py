"""Results as CSV files and as Markdown tables."""

import csv
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple

from shapes import AnyShape, Shape, select

Times = dict[Shape, dict[str, float]]
"""Microseconds, by shape and candidate."""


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


class Floor(NamedTuple):
    """The least ratio that a comparison should reach."""

    bound: float
    shapes: str = "*"
    """The shapes that it covers, written as for `--shapes`."""
    each: bool = False
    """Whether it holds for each of them, and not for their geometric mean."""


class Comparison(NamedTuple):
    """One of our candidates against the fastest of some peers, shape by shape."""

    label: str
    against: str
    ours: str
    peers: tuple[str, ...]
    floors: tuple[Floor, ...] = ()
    optional_peers: tuple[str, ...] = ()
    """Further peers, which count on the shapes that they support."""

    def ratio(self, times: Mapping[str, float]) -> float:
        """Above 1, ours is faster. NaN if ours or any peer has no time, since that peer might have
        been the fastest."""
        if not all(name in times for name in (self.ours, *self.peers)):
            return math.nan
        peers = (*self.peers, *self.optional_peers)
        return min(times[peer] for peer in peers if peer in times) / times[self.ours]


def floor_goals(
    times: Mapping[AnyShape, Mapping[str, float]],
    comparisons: Iterable[Comparison],
    prefix: str = "",
) -> list[Goal]:
    """A goal for each floor that covers any of these shapes."""
    goals = []
    for comparison in comparisons:
        for floor in comparison.floors:
            if ratios := [comparison.ratio(times[shape]) for shape in select(times, floor.shapes)]:
                measured = min(ratios, key=worst_first) if floor.each else geomean(ratios)
                scope = "" if floor.shapes == "*" else f", {floor.shapes}"
                statistic = f"{'worst' if floor.each else 'mean'} of {len(ratios)}"
                name = f"{prefix}{comparison.label} against {comparison.against}{scope}"
                goals.append(Goal(f"{name} ({statistic})", measured, floor.bound))
    return goals


def ratio_table(
    times: Mapping[AnyShape, Mapping[str, float]], comparisons: Iterable[Comparison]
) -> str:
    """Geometric means of speed ratios, over all shapes and by class, and the worst shape."""
    kinds = list(dict.fromkeys(shape.kind for shape in times))
    if len(kinds) == 1:
        kinds.clear()
    rows = []
    for comparison in comparisons:
        ratios = {shape: comparison.ratio(us) for shape, us in times.items()}
        classes = [[r for shape, r in ratios.items() if shape.kind == kind] for kind in kinds]
        means = [f"{geomean(members):.3f}" for members in (ratios.values(), *classes)]
        worst, least = min(ratios.items(), key=lambda item: worst_first(item[1]))
        rows.append([comparison.label, comparison.against, *means, f"{least:.3f} at {worst}"])
    return table(["ours", "against", "all", *kinds, "worst"], rows)


def figure_table(title: str, figures: Mapping[AnyShape, Mapping[str, float]]) -> str:
    """A row for each shape and a column for each candidate."""
    names = list(dict.fromkeys(name for row in figures.values() for name in row))
    rows = (
        [shape, *(f"{row[name]:.1f}" if name in row else "" for name in names)]
        for shape, row in figures.items()
    )
    return table([title, *names], rows)


class TimesFile(Generic[AnyShape]):
    """A CSV file that grows shape by shape, so that a run cut short keeps what it measured."""

    def __init__(self, name: str, device: str) -> None:
        self.path = results_dir() / f"{name}.csv"
        self.device = device
        self.times: dict[AnyShape, dict[str, float]] = {}

    def add(self, shape: AnyShape, times: dict[str, float], plans: Mapping[str, str]) -> None:
        axes = shape._asdict()
        with self.path.open("a" if self.times else "w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not self.times:
                writer.writerow(("device", *axes, "candidate", "us", "plan"))
            writer.writerows(
                (self.device, *axes.values(), name, f"{us:.2f}", plans.get(name, ""))
                for name, us in times.items()
            )
        self.times[shape] = times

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
    """The device and the times in a file of the dense benchmark."""
    device, times = "", Times()
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            device = row["device"]
            shape = Shape(*(int(row[axis]) for axis in Shape._fields))
            # The first release named this column "contender".
            name = row.get("contender") or row["candidate"]
            times.setdefault(shape, {})[name] = float(row["us"])
    return device, times
