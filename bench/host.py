"""Times what an eager call costs the host, against PyTorch's own ops.

The matrices are so small that the GPU keeps up, and the clock stops before it is waited for.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

import fp8_torch
from operands import BF16, normal, quantize_rows
from options import positive
from report import Goal, goal_table, table

STEP = "Float8Linear's two passes, against bf16"
CEILINGS = {"scaled_mm, tensorwise": 1.25, "scaled_mm, rowwise": 1.25, STEP: 1.8}
# Too few to fill the driver's queue, which would make a launch wait for the GPU.
CALLS = 100
M, N, K = 16, 256, 256

Call = Callable[[], object]


def pairs(device: torch.device) -> dict[str, tuple[Call, Call]]:
    """Our call and PyTorch's, each of which allocates its result."""
    x = normal(device, M, K).requires_grad_()
    bf16 = torch.nn.Linear(K, N, bias=False, device=device, dtype=BF16)
    fp8, gradient = fp8_torch.Float8Linear.from_linear(bf16), normal(device, M, N)
    (a, a_scales), (b, b_scales) = quantize_rows(x.detach()), quantize_rows(bf16.weight.detach())
    one = torch.ones((), device=device)

    def gemms(*args: torch.Tensor) -> tuple[Call, Call]:
        a, b, scale_a, scale_b = args
        return (
            lambda: fp8_torch.scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16),
            lambda: torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16),
        )

    def step(layer: torch.nn.Module) -> Call:
        return lambda: torch.autograd.grad(layer(x), (x, bf16.weight), gradient)

    plain = x.detach()
    return {
        "scaled_mm, tensorwise": gemms(a, b.T, one, one),
        "scaled_mm, rowwise": gemms(a, b.T, a_scales, b_scales.T),
        "quantize by row, against a bare cast": (
            lambda: fp8_torch.quantize(plain, granularity="row"),
            lambda: plain.to(a.dtype),
        ),
        STEP: (step(fp8), step(bf16)),
    }


def host_us(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def run(candidates: Mapping[str, tuple[Call, Call]], rounds: int) -> str:
    samples: dict[Call, list[float]] = {call: [] for pair in candidates.values() for call in pair}
    for call in samples:
        call()
    for _ in range(rounds):
        for call in random.sample(list(samples), len(samples)):
            samples[call].append(host_us(call))
    rows, goals = [], []
    for name, pair in candidates.items():
        ours, theirs = (statistics.median(samples[call]) for call in pair)
        rows.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
        if name in CEILINGS:
            goals.append(Goal(f"{name}: ratio of costs", ours / theirs, CEILINGS[name], True))
    return f"{table(['µs a call', 'ours', 'PyTorch', 'ratio'], rows)}\n\n{goal_table(goals)}"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench host", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=15, help="default: %(default)s")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.")
    print(run(pairs(torch.device("cuda")), args.rounds))
