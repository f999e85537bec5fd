"""The operands of one shape, which all suites of the dense benchmark share."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import fp8_torch
from checker import Builders, Candidate
from operands import BF16, MODES, Weights, normal, quantize_rows
from peers import cublaslt

Activations = Callable[[], tuple[torch.Tensor, torch.Tensor]]
"""Gives a GEMM its codes and their scales, perhaps by running a kernel first."""


class Problem:
    def __init__(self, m: int, weights: Weights) -> None:
        self.weights = weights
        device = weights.scales.device
        self.x = normal(device, m, len(weights.unscaled))
        self.codes, self.scales = quantize_rows(self.x)
        self._one = torch.ones((), device=device)
        self._unscaled = self.codes.float() @ weights.unscaled
        self._scaled = self._unscaled * self.scales * weights.scales
        self._tuned: dict[str, cublaslt.TunedGemm] = {}

    def quantized(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.codes, self.scales

    def plans(self, mode: str, **options: Any) -> list[str]:
        """The plans that can run it, the planner's choice first."""
        a, b = self.codes, self.weights.cold[0]
        return fp8_torch.list_plans(a, b, BF16, mode == "fast", **options)

    def ours(self, mode: str, activations: Activations | None = None, **options: Any) -> Candidate:
        """`fp8_torch.scaled_mm`, with row scales and these keyword options."""
        gemm = functools.partial(fp8_torch.scaled_mm, **options)
        plan = options.get("plan") or self.plans(mode, **options)[0]
        return self.candidate(gemm, mode, activations, rowwise=True)._replace(plan=plan)

    def torch_modes(self, prefix: str = "", activations: Activations | None = None) -> Builders:
        """Every mode of `torch._scaled_mm`."""
        return {
            f"{prefix}torch_{scaling}_{mode}": functools.partial(
                self.candidate, torch._scaled_mm, mode, activations, rowwise
            )
            for scaling, rowwise in (("tensorwise", False), ("rowwise", True))
            for mode in MODES
        }

    def peers(self, prefix: str = "", activations: Activations | None = None) -> Builders:
        """Those modes, and cuBLASLt's fastest algorithm for each mode of accumulation."""
        return self.torch_modes(prefix, activations) | {
            f"{prefix}cublaslt_{mode}": functools.partial(self._cublaslt, mode, activations)
            for mode in MODES
        }

    def candidate(
        self,
        gemm: Callable[..., torch.Tensor],
        mode: str,
        activations: Activations | None,
        rowwise: bool,
    ) -> Candidate:
        """`gemm` has the arguments of `torch._scaled_mm`. Tensorwise scales are one."""

        def call(index: int) -> torch.Tensor:
            codes, row_scales = (activations or self.quantized)()
            scales = (row_scales, self.weights.scales) if rowwise else (self._one, self._one)
            weight = self.weights.cold[index]
            return gemm(codes, weight, *scales, out_dtype=BF16, use_fast_accum=mode == "fast")

        return Candidate(call, self._scaled if rowwise else self._unscaled)

    def _cublaslt(self, mode: str, activations: Activations | None) -> Candidate:
        if mode not in self._tuned:
            out, scales = torch.empty_like(self._unscaled, dtype=BF16), (self._one, self._one)
            weights = self.weights.cold
            self._tuned[mode] = cublaslt.TunedGemm(self.codes, weights, scales, out, mode == "fast")
        gemm, source = self._tuned[mode], activations or self.quantized
        return Candidate(lambda i: gemm(source()[0], i), self._unscaled, gemm.plan)
