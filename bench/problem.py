"""The operands of one shape, which all dense races share."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import fp8_torch
from operands import BF16, MODES, layer_weights, normal, quantize_rows
from referee import Contender
from shapes import Shape

Activations = Callable[[], tuple[torch.Tensor, torch.Tensor]]
"""Gives a GEMM its codes and their scales, perhaps by running a kernel first."""


class Problem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.weights = layer_weights(shape.n, shape.k, device)
        self.x = normal(device, shape.m, shape.k)
        self.codes, self.scales = quantize_rows(self.x)
        self._one = torch.ones((), device=device)
        self._unscaled = self.codes.float() @ self.weights.unscaled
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
        return self.contender(gemm, mode, activations, rowwise=True)._replace(plan=plan)

    def peers(
        self, prefix: str = "", activations: Activations | None = None
    ) -> dict[str, Contender]:
        """Every mode of `torch._scaled_mm`."""
        return {
            f"{prefix}torch_{scaling}_{mode}": self.contender(
                torch._scaled_mm, mode, activations, rowwise
            )
            for scaling, rowwise in (("tensorwise", False), ("rowwise", True))
            for mode in MODES
        }

    def contender(
        self,
        gemm: Callable[..., torch.Tensor],
        mode: str,
        activations: Activations | None,
        rowwise: bool,
    ) -> Contender:
        """`gemm` has the arguments of `torch._scaled_mm`. Tensorwise scales are one."""

        def call(index: int) -> torch.Tensor:
            codes, row_scales = (activations or self.quantized)()
            scales = (row_scales, self.weights.scales) if rowwise else (self._one, self._one)
            weight = self.weights.cold[index]
            return gemm(codes, weight, *scales, out_dtype=BF16, use_fast_accum=mode == "fast")

        return Contender(call, self._scaled if rowwise else self._unscaled)
