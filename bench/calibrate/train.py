"""Trains the planner's correction, and prints `weights.h`: python train.py FEATURES [HEADER].

`fit` writes the features. With the present `weights.h` as HEADER, it fine-tunes those weights.
Every fifth problem stays out of a first training, to show how well the correction carries over.
The weights come from a second one, on all of them.
"""

import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

WIDTHS = (96, 48)
MAX_LOG_CORRECTION = 0.3
BATCH = 96
# The steps, the peak learning rate and the weight decay.
TRAINING, FINE_TUNING = (40000, 8e-3, 0.15), (4000, 1.5e-3, 0.0)
# These three mean what they do in fit.cpp.
SOFTNESS, CLIFF_WEIGHT, ACCURACY_WEIGHT = 0.012, 8, 10


class Timings(NamedTuple):
    """Each has a row for each problem, and a column for each plan. Times are logarithms."""

    exists: Tensor
    is_corrected: Tensor
    time: Tensor
    estimate: Tensor
    features: Tensor

    def select(self, problems: Tensor) -> "Timings":
        return Timings(*(field[problems] for field in self))

    def regrets(self) -> Tensor:
        """How much slower each plan is than the fastest one."""
        return self.time - self.time.where(self.exists, torch.inf).amin(1, keepdim=True)


def read_header(path: str) -> list[Tensor]:
    """The centres, the scales and then the layers, as `print_header` wrote them."""
    arrays = re.findall(r"\[(\d+)\] = \{(.*?)\}", Path(path).read_text(), re.DOTALL)
    return [
        torch.tensor([float(number) for number in numbers.split(",")]).view(-1, int(width))
        for width, numbers in arrays
    ]


def read(path: str, start: list[Tensor]) -> tuple[Timings, Tensor, Tensor]:
    """Also returns the centres and the scales that have mapped each feature to [-1, 1]."""
    lines = torch.from_numpy(np.loadtxt(path, dtype=np.float32))
    lines[:, 2:4].log_()
    least, most = lines[:, 4:].aminmax(dim=0)
    centres, scales = (least + most) / 2, 2 / (most - least).clamp(min=1e-3)
    if start:
        centres, scales = start[0][0], start[1][0]
    lines[:, 4:] = ((lines[:, 4:] - centres) * scales).clamp(-1, 1)
    counts = lines[:, 0].long().bincount()
    table = nn.utils.rnn.pad_sequence(list(lines.split(counts.tolist())), batch_first=True)
    exists = torch.arange(table.shape[1]) < counts[:, None]
    timings = Timings(exists, table[..., 1] > 0, table[..., 2], table[..., 3], table[..., 4:])
    return timings.select(timings.is_corrected.any(1)), centres, scales


def correct(network: nn.Sequential, timings: Timings) -> Tensor:
    corrections: Tensor = network(timings.features)[..., 0].tanh()
    return timings.estimate + MAX_LOG_CORRECTION * corrections


def loss(estimates: Tensor, timings: Timings) -> Tensor:
    chances = (-estimates / SOFTNESS).where(timings.is_corrected, -torch.inf).softmax(1)
    regrets = timings.regrets()
    ranking = (chances * regrets * (1 + CLIFF_WEIGHT * regrets)).sum(1).mean()
    # An error that all of a problem's plans share changes no choice.
    errors = (estimates - timings.time) * timings.exists
    errors = errors - errors.sum(1, keepdim=True) / timings.exists.sum(1, keepdim=True)
    errors = errors[timings.exists]
    return ranking + ACCURACY_WEIGHT * nn.functional.smooth_l1_loss(errors, 0 * errors, beta=0.03)


def train(timings: Timings, start: list[Tensor]) -> nn.Sequential:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(timings.features.shape[-1], WIDTHS[0]),
        nn.ReLU(),
        nn.Linear(*WIDTHS),
        nn.ReLU(),
        nn.Linear(WIDTHS[1], 1),
    )
    for layer, values in zip(list(network)[::2], start[2:], strict=False):
        layer.load_state_dict({"weight": values[:-1].T, "bias": values[-1]})
    steps, rate, decay = FINE_TUNING if start else TRAINING
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    for _ in range(steps):
        batch = timings.select(torch.randint(len(timings.time), [BATCH]))
        optimizer.zero_grad()
        torch.autograd.backward(loss(correct(network, batch), batch))
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def report(name: str, estimates: Tensor, timings: Timings) -> None:
    chosen = estimates.where(timings.is_corrected, torch.inf).argmin(1, keepdim=True)
    regrets = timings.regrets().gather(1, chosen)
    mean, cliffs = (-regrets.mean()).exp(), ((-regrets).exp() < 0.9).sum()
    print(
        f"{name}, the planner has {mean:.4f} of the best speed on {len(regrets)} problems, "
        f"and under 0.9 on {cliffs}",
        file=sys.stderr,
    )


def define(name: str, values: Tensor) -> str:
    numbers = ", ".join(f"{round(value, 3):g}" for value in values.flatten().tolist())
    sizes = "".join(f"[{size}]" for size in values.shape)
    body = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
    return f"constexpr float {name}{sizes} = {{\n{body}}};"


def print_header(network: nn.Sequential, centres: Tensor, scales: Tensor) -> None:
    print("// The weights of the planner's correction, as `bench/calibrate/train.py` prints them.")
    print("#pragma once\n\nnamespace fp8::gemm::sm90 {\n")
    print(f"constexpr float kMaxLogCorrection = {MAX_LOG_CORRECTION};\n\n// clang-format off")
    print(define("kFeatureCentres", centres), define("kFeatureScales", scales), sep="\n")
    layers = (layer for layer in network if isinstance(layer, nn.Linear))
    for name, layer in zip(("First", "Second", "Last"), layers, strict=True):
        print(define(f"k{name}Layer", torch.cat([layer.weight.T, layer.bias[None]])))
    print("// clang-format on\n\n}  // namespace fp8::gemm::sm90")


def main(path: str, header: str | None = None) -> None:
    start = read_header(header) if header else []
    timings, centres, scales = read(path, start)
    is_held_out = torch.arange(len(timings.time)) % 5 == 4
    held_out = timings.select(is_held_out)
    report("Without the correction", held_out.estimate, held_out)
    report("With it", correct(train(timings.select(~is_held_out), start), held_out), held_out)
    print_header(train(timings, start), centres, scales)


if __name__ == "__main__":
    main(*sys.argv[1:])
