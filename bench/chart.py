"""Draws our speed beside the peers', from a CSV of `dense` or of `model`. Needs matplotlib."""

import argparse
import csv
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from peers import torch_modes, tuned_cublaslt
from report import Times, read_times

COLUMNS = 4

# The label and the colour of each candidate of `model`.
BARS = {
    "bf16": ("bf16", "#999999"),
    "torchao": ("torchao", "#e69f00"),
    "fp8_unfused": ("ours, fuse=False", "#56b4e9"),
    "fp8": ("ours", "#0072b2"),
}


class Line(NamedTuple):
    label: str
    candidates: tuple[str, ...]
    """The fastest of these counts, shape by shape."""
    color: str
    style: str


def lines(mode: str, timed: Container[str]) -> list[Line]:
    """The first is the baseline of the ratios."""
    baseline = "tuned cuBLASLt", tuned_cublaslt(mode)
    if f"cublaslt_{mode}" not in timed:
        baseline = "torch._scaled_mm's best mode", torch_modes(mode)
    return [
        Line(*baseline, "#444444", "s--"),
        Line("torch._scaled_mm, rowwise", (f"torch_rowwise_{mode}",), "#e69f00", "^:"),
        Line("ours, rowwise", (f"fp8_{mode}",), "#0072b2", "o-"),
    ]


def draw_layer(panel: SubFigure, times: Times, mode: str) -> None:
    """Speed above, and below it the ratio, in which small differences can be seen."""
    speed, ratio = panel.subplots(2, sharex=True, height_ratios=(3, 2))
    shapes = sorted(times)
    batches = [shape.m for shape in shapes]
    baseline = None
    for line in lines(mode, times[shapes[0]]):
        tflops = [s.tflops(min(times[s][name] for name in line.candidates)) for s in shapes]
        baseline = baseline or tflops
        ratios = [ours / theirs for ours, theirs in zip(tflops, baseline, strict=True)]
        for axes, values in ((speed, tflops), (ratio, ratios)):
            axes.plot(batches, values, line.style, color=line.color, label=line.label, markersize=4)
            axes.grid(color="#e6e6e6")
    speed.set(title=f"N = {shapes[0].n}, K = {shapes[0].k}", ylabel="TFLOP/s", ylim=(0, None))
    ratio.set(xscale="log", xlabel="M", ylabel="× cuBLASLt")
    ratio.set_xticks(batches, map(str, batches), rotation=60)
    ratio.minorticks_off()


def draw_dense(device: str, times: Times, mode: str) -> Figure:
    layers: dict[tuple[int, int], Times] = {}
    for shape, us in times.items():
        layers.setdefault((shape.n, shape.k), {})[shape] = us
    rows = -(-len(layers) // COLUMNS)
    figure = Figure(figsize=(3.2 * COLUMNS, 3.6 * rows + 0.7), layout="constrained")
    panels = figure.subfigures(rows, COLUMNS, squeeze=False)
    for panel, layer in zip(panels.flat, layers.values(), strict=False):
        draw_layer(panel, layer, mode)
    figure.suptitle(f"E4M3 GEMM with {mode} accumulation and bf16 output, on an {device}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def draw_phase(axes: Axes, us: dict[str, float]) -> None:
    names = [name for name in BARS if name in us]
    labels, colors = zip(*(BARS[name] for name in names), strict=True)
    speedups = [us["bf16"] / us[name] for name in names]
    bars = axes.barh(labels, speedups, color=colors)
    figures = [
        f"{x:.2f}×, {us[name] / 1000:.1f} ms" for name, x in zip(names, speedups, strict=True)
    ]
    axes.bar_label(bars, figures, padding=3)
    axes.set(xticks=[], xmargin=0.55)
    axes.yaxis.set_inverted(True)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_model(rows: list[dict[str, str]]) -> Figure:
    phases: dict[str, dict[str, float]] = {}
    for row in rows:
        decode = row["tokens"] == "1"
        title = f"Decode, batch {row['batch']}" if decode else f"Prefill of {row['tokens']} tokens"
        phases.setdefault(title, {})[row["candidate"]] = float(row["us"])
    figure = Figure(figsize=(2.7 * len(phases) + 1.1, 2.0), layout="constrained")
    panels = figure.subplots(1, len(phases), sharex=True, sharey=True, squeeze=False)
    for axes, (title, us) in zip(panels.flat, phases.items(), strict=True):
        draw_phase(axes, us)
        axes.set_title(title, loc="left", fontweight="bold")
    figure.suptitle(f"Llama-8B on an {rows[0]['device']}: speedup over bf16, and a step's time")
    return figure


def draw(path: Path, mode: str) -> Figure:
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows:
        raise ValueError("it has no rows")
    return draw_model(rows) if "tokens" in rows[0] else draw_dense(*read_times(path), mode)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench chart", description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--mode", choices=("fast", "precise"), default="fast", help="for `dense`")
    parser.add_argument("--output", type=Path, help="default: the CSV's name, with .svg")
    args = parser.parse_args(argv)
    output = args.output or args.csv.with_suffix(".svg")
    # Text stays text, and the same CSV gives the same file.
    mpl.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "fp8"})
    try:
        draw(args.csv, args.mode).savefig(output, metadata={"Date": None})
    except KeyError as missing:
        parser.error(f"{args.csv} lacks {missing}: chart a run of `dense` or `model` that has it")
    except (OSError, ValueError) as error:
        parser.error(f"cannot chart {args.csv}: {error}")
    print(output)
