"""Draws speed against M beside the peers, from a CSV of the dense benchmark. Needs matplotlib."""

import argparse
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure, SubFigure

from peers import torch_modes, tuned_cublaslt
from report import Times, read_times

COLUMNS = 4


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


def draw(device: str, times: Times, mode: str) -> Figure:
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


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench chart", description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--mode", choices=("fast", "precise"), default="fast")
    parser.add_argument("--output", type=Path, help="default: the CSV's name, with .svg")
    args = parser.parse_args(argv)
    output = args.output or args.csv.with_suffix(".svg")
    # Text stays text, and the same CSV gives the same file.
    mpl.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "fp8"})
    try:
        device, times = read_times(args.csv)
        if not times:
            raise ValueError("it has no rows")
        draw(device, times, args.mode).savefig(output, metadata={"Date": None})
    except KeyError as missing:
        parser.error(f"{args.csv} lacks {missing}, so it is not from the `gemm` suite")
    except (OSError, ValueError) as error:
        parser.error(f"cannot chart {args.csv}: {error}")
    print(output)
