"""Benchmarks Llama-8B's MLP block as a fused model runs it, against the same without a gated GEMM.

Both sides fuse the residual and the norm into the first quantize, and add the second GEMM to the
residual. The unfused side writes gate and up, and fuses SiLU into the second quantize.
"""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fp8_torch
from checker import Candidate, Case, Checker, Tolerance
from command import Parser
from fp8_torch import FrozenLinear
from fp8_torch._serving._op import fused
from operands import BF16, Granularity, normal
from report import Comparison, Floor, floor_goals
from shapes import Shape

SHAPES = [Shape(m, 14336, 4096) for m in (1, 16, 64, 256, 512, 1024, 2048, 8192)]
SCHEMES: dict[str, tuple[Granularity, Literal["row", "1x128"]]] = {
    "row": ("row", "row"),
    "block": ("128x128", "1x128"),
}
# At decode both sides launch the same kernels, so the floor allows for noise alone.
FLOORS = (Floor(1.04, "1024x*,large"), Floor(0.99, "decode"))
COMPARISONS = [
    Comparison(f"{scheme} scales", "unfused", f"{scheme}_fused", (f"{scheme}_unfused",), FLOORS)
    for scheme in SCHEMES
]
EPS = 1e-5
# Two products of rounded operands, against the block in f32.
TOLERANCE = Tolerance(relative=0.08, element=0.6)


class Weights(NamedTuple):
    """Together they are several times L2, so one copy is always cold."""

    gate_up: Tensor
    down: Tensor


@functools.lru_cache(maxsize=1)
def weights_of(n: int, k: int, device: torch.device) -> Weights:
    return Weights(normal(device, 2 * n, k) / k**0.5, normal(device, k, n) / n**0.5)


def prepare(shape: Shape, device: torch.device) -> Case:
    weights, norm = weights_of(shape.n, shape.k, device), normal(device, shape.k).sign()
    x, residual = (normal(device, shape.m, shape.k) / 8 for _ in range(2))
    summed = (x + residual).float()
    normed = functional.rms_norm(summed, [shape.k], norm.float(), EPS)
    gate, up = (normed @ weights.gate_up.float().T).chunk(2, 1)
    expected = summed + (functional.silu(gate) * up) @ weights.down.float().T

    def build(scheme: str, is_fused: bool) -> Candidate:
        granularity, activations = SCHEMES[scheme]
        gate_up, down = (fp8_torch.quantize(it, granularity=granularity) for it in weights)
        parts = [*zip(gate_up[0].chunk(2), gate_up[1].chunk(2), strict=True), down]
        layers = [FrozenLinear(*part, activations=activations)._fields() for part in parts]

        def unfused(_: int) -> Tensor:
            out = torch.empty_like(x)
            source = fp8_torch.RmsNorm(x, norm, EPS, residual, out)
            a, scales = fp8_torch.quantize(source, granularity=activations)
            both = fp8_torch.scaled_mm(a, gate_up[0].T, scales, gate_up[1].T, out_dtype=BF16)
            hidden = fp8_torch.SiluMul(*both.chunk(2, 1))
            a, scales = fp8_torch.quantize(hidden, granularity=activations)
            return fp8_torch.scaled_mm(a, down[0].T, scales, down[1].T, out=out, add_to_output=True)

        call = (lambda _: fused(layers, x, norm, EPS, residual)) if is_fused else unfused
        return Candidate(call, expected, tolerance=TOLERANCE)

    builders = {
        f"{scheme}_{side}": functools.partial(build, scheme, side == "fused")
        for scheme in SCHEMES
        for side in ("fused", "unfused")
    }
    return Case(builders, copies=2)


def run(checker: Checker, selected: list[Shape]) -> str:
    results = checker.series("mlp", selected, prepare)
    return results.report(COMPARISONS, floor_goals(results.times, COMPARISONS))


def main(argv: list[str]) -> None:
    Parser("mlp", __doc__).run(argv, SHAPES, run)
