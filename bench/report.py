"""Results as CSV files and as Markdown tables of ratios."""

import csv
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shapes import CLASSES, Shape

Times = dict[Shape, dict[str, float]]
"""Microseconds, by shape and contender."""


def results_dir() -> Path:
    """The folder for CSV files, which exists once this returns."""
    path = Path(os.environ.get("FP8_RESULTS", "results"))
    path.mkdir(parents=True, exist_ok=True)
    return path


def geomean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


class Comparison(NamedTuple):
    """One of our contenders against the fastest of some peers, shape by shape."""

    label: str
    against: str
    ours: str
    peers: tuple[str, ...]

    def ratio(self, times: Mapping[str, float]) -> float:
        """Above 1, ours is faster."""
        return min(times[peer] for peer in self.peers) / times[self.ours]


def ratio_table(times: Times, comparisons: Iterable[Comparison]) -> str:
    """Geometric means of speed ratios, over all shapes and by class, and the worst shape."""
    rows = []
    for comparison in comparisons:
        ratios = {shape: comparison.ratio(us) for shape, us in times.items()}
        groups = [[r for s, r in ratios.items() if s.size_class == name] for name in CLASSES]
        means = [f"{geomean(g):.3f}" if g else "" for g in (list(ratios.values()), *groups)]
        worst = min(ratios, key=ratios.__getitem__)
        rows.append(
            [comparison.label, comparison.against, *means, f"{ratios[worst]:.3f} at {worst}"]
        )
    return table(["ours", "against", "all", *CLASSES, "worst"], rows)


class TimesFile:
    """A CSV file that grows shape by shape, so that a run cut short keeps what it measured."""

    def __init__(self, name: str, device: str) -> None:
        self.path = results_dir() / f"{name}.csv"
        self.device = device
        self.times: Times = {}
        self.path.write_text("device,m,n,k,contender,us,plan\n")

    def add(self, shape: Shape, times: dict[str, float], plans: Mapping[str, str]) -> None:
        self.times[shape] = times
        with self.path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                (self.device, *shape, name, f"{us:.2f}", plans.get(name, ""))
                for name, us in times.items()
            )


def read_times(path: Path) -> tuple[str, Times]:
    """The device and the times in a file that TimesFile wrote."""
    device, times = "", Times()
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            device = row["device"]
            shape = Shape(*(int(row[axis]) for axis in Shape._fields))
            times.setdefault(shape, {})[row["contender"]] = float(row["us"])
    return device, times
