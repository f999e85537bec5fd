"""The operands of one shape, which all dense races share, and the check that precedes timing."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import fp8_torch
import timing
from shapes import Shape

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
MODES = ("fast", "precise")
# Rounding to bf16 and fast accumulation each cost a few parts in a thousand on normal data.
MAX_RELATIVE_ERROR = 1e-2
# A few wrong elements hide in a norm, so none may be further off than this share of the RMS.
MAX_ELEMENT_ERROR = 0.25


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes and a column of scales, by PyTorch alone."""
    amax = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    multiplier = torch.full_like(amax, torch.finfo(E4M3).max) / amax
    return (x * multiplier).to(E4M3), 1 / multiplier


def check(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    """Exits unless `result` is right. Then spoils it, since its memory will be the next
    contender's output, and one that wrote nothing must not pass."""
    if result.shape != expected.shape:
        raise SystemExit(f"error: {name} is {tuple(result.shape)}, not {tuple(expected.shape)}")
    difference, norm = result - expected, float(expected.norm())
    relative = float(difference.norm()) / norm
    element = float(difference.abs_().max()) / (norm / expected.numel() ** 0.5)
    if not (relative < MAX_RELATIVE_ERROR and element < MAX_ELEMENT_ERROR):
        raise SystemExit(
            f"error: {name} is wrong: its relative error is {relative:.2g}, "
            f"and its worst element is off by {element:.2g} of the RMS"
        )
    result.fill_(torch.nan)


@dataclass(frozen=True)
class Contender:
    call: Callable[[int], torch.Tensor]
    rowwise: bool = True
    """Whether it applies the row scales. The others multiply by one."""
    plan: str = ""


class Weights:
    """A quantized N×K weight, transposed as `scaled_mm` takes it."""

    def __init__(self, n: int, k: int, device: torch.device) -> None:
        codes, scales = quantize_rows(torch.randn(n, k, device=device, dtype=BF16))
        self.cold = [codes.clone().T for _ in range(timing.copies(n * k))]
        self.scales = scales.T
        self.decoded = codes.float().T


_weights = functools.lru_cache(maxsize=1)(Weights)

Activations = Callable[[], tuple[torch.Tensor, torch.Tensor]]
"""Gives a GEMM its codes and their scales, perhaps by running a kernel first."""


class Problem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self.weights = _weights(shape.n, shape.k, device)
        self.x = torch.randn(shape.m, shape.k, device=device, dtype=BF16)
        self.codes, self.scales = quantize_rows(self.x)
        self._one = torch.ones((), device=device)
        self._unscaled = self.codes.float() @ self.weights.decoded
        self._scaled = self._unscaled * self.scales * self.weights.scales

    def quantized(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.codes, self.scales

    def plans(self, mode: str, **options: Any) -> list[str]:
        """The planner's candidates, its choice first."""
        a, b = self.codes, self.weights.cold[0]
        return fp8_torch.list_plans(a, b, BF16, mode == "fast", **options)

    def ours(self, mode: str, activations: Activations | None = None, **options: Any) -> Contender:
        """`fp8_torch.scaled_mm`, with row scales and these keyword options."""
        gemm = functools.partial(fp8_torch.scaled_mm, **options)
        plan = options.get("plan") or self.plans(mode, **options)[0]
        return Contender(self._call(gemm, mode, activations, rowwise=True), plan=plan)

    def peers(
        self, prefix: str = "", activations: Activations | None = None
    ) -> dict[str, Contender]:
        """Every mode of `torch._scaled_mm`."""
        return {
            f"{prefix}torch_{scaling}_{mode}": Contender(
                self._call(torch._scaled_mm, mode, activations, rowwise), rowwise
            )
            for scaling, rowwise in (("tensorwise", False), ("rowwise", True))
            for mode in MODES
        }

    def race(
        self, contenders: Mapping[str, Contender], rounds: int, round_us: float
    ) -> dict[str, float]:
        """Checks each contender, then times them all."""
        for name, contender in contenders.items():
            expected = self._scaled if contender.rowwise else self._unscaled
            check(f"{name} {contender.plan} at {self.shape}", contender.call(0), expected)
        calls = {name: contender.call for name, contender in contenders.items()}
        return timing.race(calls, len(self.weights.cold), rounds, round_us)

    def _call(
        self,
        gemm: Callable[..., torch.Tensor],
        mode: str,
        activations: Activations | None,
        rowwise: bool,
    ) -> Callable[[int], torch.Tensor]:
        def call(index: int) -> torch.Tensor:
            codes, row_scales = (activations or self.quantized)()
            scales = (row_scales, self.weights.scales) if rowwise else (self._one, self._one)
            weight = self.weights.cold[index]
            return gemm(codes, weight, *scales, out_dtype=BF16, use_fast_accum=mode == "fast")

        return call
