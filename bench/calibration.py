"""Times the calibration of blocks of Llama-8B's shape, and measures the GPU's peak memory.

The model has random bf16 weights and stays in the host's memory. The times are those of the whole
call, with its copies and its report. With `--plot`, it only draws reports that `calibrate` wrote.
"""

import argparse
import json
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

import fp8_torch
from fp8_torch._serving._schemes import SchemeName
from options import positive
from report import Goal, goal_table, table

HIDDEN, INTERMEDIATE, HEAD, QUERIES_PER_KEY = 4096, 14336, 128, 4
TOKENS = (4, 2048)
MOST_SECONDS = 60
MOST_GROWTH = 1.02


class Block(nn.Module):
    """Llama's layers and attention, without its positions."""

    def __init__(self) -> None:
        super().__init__()
        keys = HIDDEN // QUERIES_PER_KEY
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(HIDDEN, width, bias=False)
            for width in (HIDDEN, keys, keys, HIDDEN, INTERMEDIATE, INTERMEDIATE)
        )
        self.down = nn.Linear(INTERMEDIATE, HIDDEN, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        x = functional.rms_norm(hidden, [HIDDEN])
        q, k, v = (
            it(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for it in (self.q, self.k, self.v)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        hidden = hidden + self.o(heads.transpose(1, 2).flatten(2))
        x = functional.rms_norm(hidden, [HIDDEN])
        output: Tensor = hidden + self.down(functional.silu(self.gate(x)) * self.up(x))
        return output


def measure(scheme: SchemeName, blocks: int, device: torch.device) -> tuple[float, float]:
    """The seconds for each block, and the peak in GiB."""
    with device:
        model = nn.Sequential(*(Block().bfloat16().cpu() for _ in range(blocks)))
        batches = torch.randn(*TOKENS, HIDDEN, dtype=torch.bfloat16).cpu().split(1)
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    fp8_torch.calibrate(model, batches, scheme, device=device, progress=False)
    return (time.perf_counter() - start) / blocks, torch.cuda.max_memory_allocated() / 2**30


def run(schemes: list[SchemeName], depths: list[int], device: torch.device) -> str:
    """Memory is compared between depths under the first scheme alone."""
    rows, goals, peaks = [], [], []
    for scheme, blocks in [(schemes[0], it) for it in depths] + [(it, 1) for it in schemes[1:]]:
        seconds, peak = measure(scheme, blocks, device)
        rows.append([scheme, str(blocks), f"{seconds:.1f}", f"{peak:.2f}"])
        print(*rows[-1], flush=True)
        goals.append(Goal(f"{scheme}, {blocks} deep, seconds a block", seconds, MOST_SECONDS, True))
        peaks.append(peak)
    if len(depths) > 1:
        growth = max(peaks[: len(depths)]) / peaks[0]
        goals.append(Goal("peak memory, against the first depth's", growth, MOST_GROWTH, True))
    return f"{table(['scheme', 'blocks', 's a block', 'peak, GiB'], rows)}\n\n{goal_table(goals)}"


def plot(reports: list[Path], output: Path) -> None:
    """A column for each report, and in it a line for each kind of layer through the blocks."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "fp8"})
    figure = Figure(figsize=(3.4 * len(reports), 5), layout="constrained")
    panels = figure.subplots(2, len(reports), sharex=True, sharey="row", squeeze=False)
    for path, column in zip(reports, panels.T, strict=True):
        kinds = defaultdict(list)
        for layer in json.loads(path.read_text())["layers"]:
            if match := re.search(r"(\d+)\.(.+)", layer["name"]):
                kinds[match[2]].append((int(match[1]), layer))
        for axes, field, label in zip(
            column, ("sqnr", "total_sqnr"), ("own", "total"), strict=True
        ):
            for kind, layers in kinds.items():
                blocks, values = zip(*((block, it[field]) for block, it in layers), strict=True)
                axes.plot(blocks, values, label=kind, linewidth=1)
            axes.set(ylabel=f"{label} SQNR, dB")
            axes.grid(color="#e6e6e6")
            axes.label_outer()
        column[0].set(title=path.stem)
        column[1].set(xlabel="block")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(output, metadata={"Date": None})


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench calibration", description=__doc__)
    add = parser.add_argument
    add("--schemes", nargs="+", choices=get_args(SchemeName), default=["row", "sparse"])
    add("--blocks", nargs="+", type=positive, default=[1, 4], help="default: %(default)s")
    add("--plot", nargs="+", type=Path, metavar="JSON", help="needs no GPU")
    add("--output", type=Path, default=Path("calibration.svg"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.plot:
        return plot(args.plot, args.output)
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.")
    print(run(args.schemes, args.blocks, torch.device("cuda")))
