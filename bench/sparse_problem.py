"""The operands of one shape of the sparse race, in each contender's own form."""

import dataclasses
import functools
from typing import Any

import torch
import torchao.ops

import fp8_torch
import timing
from operands import BF16, MODES, cold, normal, quantize_rows
from referee import Contender
from shapes import Shape

CUSPARSELT_ROW_MULTIPLE = 16

TorchaoWeight = tuple[torch.Tensor, torch.Tensor]
"""The values and the metadata."""


def torchao_compress(codes: torch.Tensor) -> TorchaoWeight:
    values, metadata = torchao.ops.to_sparse_semi_structured_cutlass_sm9x_f8(codes)
    return values, metadata


def torchao_linear(
    x: torch.Tensor, x_scales: torch.Tensor, weight: TorchaoWeight, scales: torch.Tensor
) -> torch.Tensor:
    """Takes columns of scales, as ours does."""
    y: torch.Tensor = torchao.ops.rowwise_scaled_linear_sparse_cutlass_f8f8(
        x, x_scales.view(-1), *weight, scales.view(-1), None, BF16
    )
    return y


class Weights:
    """Cold copies of an N×K weight: pruned for the sparse contenders, and whole for the dense."""

    def __init__(self, n: int, k: int, device: torch.device) -> None:
        codes, self.scales = quantize_rows(normal(device, n, k))
        pruned = fp8_torch.sparse_prune(codes)
        self.decoded, self.decoded_pruned = codes.float().T, pruned.float().T
        ours = fp8_torch.sparse_compress(pruned, self.scales)
        self.copies = timing.copies(ours.packed.nbytes)
        copied = functools.partial(cold, copies=self.copies)

        self.ours = [dataclasses.replace(ours, packed=packed) for packed in copied(ours.packed)]
        values, metadata = torchao_compress(pruned)
        self.torchao = list(zip(copied(values), copied(metadata), strict=True))
        self.cusparselt = copied(torch._cslt_compress(pruned))
        self.dense = copied(codes.T)


_weights = functools.lru_cache(maxsize=1)(Weights)


class SparseProblem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.weights = _weights(shape.n, shape.k, device)
        rows = shape.m + -shape.m % CUSPARSELT_ROW_MULTIPLE
        self._padded, scales = quantize_rows(normal(device, rows, shape.k))
        self.codes, self.scales = self._padded[: shape.m].clone(), scales[: shape.m].clone()
        self._unscaled = self._padded.float() @ self.weights.decoded_pruned
        self._scaled = self._unscaled[: shape.m] * self.scales * self.weights.scales.T

    def plans(self, mode: str, **options: Any) -> list[str]:
        """The planner's candidates, its choice first."""
        weight = self.weights.ours[0]
        return fp8_torch.list_sparse_plans(self.codes, weight, BF16, mode == "fast", **options)

    def ours(self, mode: str, **options: Any) -> Contender:
        def call(index: int) -> torch.Tensor:
            weight = self.weights.ours[index]
            return fp8_torch.sparse_linear(
                self.codes, self.scales, weight, None, BF16, mode == "fast", **options
            )

        return Contender(call, self._scaled, options.get("plan") or self.plans(mode, **options)[0])

    def tuned(self, mode: str) -> Contender:
        """The autotuner's choice. It is then forgotten, so that the others get the planner's."""
        with fp8_torch.autotune():
            self.ours(mode).call(0)
        plan = self.plans(mode)[0]
        fp8_torch.reset_autotune()
        return self.ours(mode, plan=plan)

    def peers(self) -> dict[str, Contender]:
        return {"torchao": self._torchao(), "cusparselt": self._cusparselt(), **self._cublaslt()}

    def _torchao(self) -> Contender:
        x, x_scales, weights = self.codes, self.scales, self.weights
        return Contender(
            lambda i: torchao_linear(x, x_scales, weights.torchao[i], weights.scales), self._scaled
        )

    def _cusparselt(self) -> Contender:
        """With the algorithm that its own search finds. It applies no scales, and writes N×M."""
        x, weights = self._padded.T, self.weights.cusparselt
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        algorithm, split, mode, _ = search(weights[0], x, None, None, BF16, False)
        return Contender(
            lambda i: torch._cslt_sparse_mm(
                weights[i], x, out_dtype=BF16, alg_id=algorithm, split_k=split, split_k_mode=mode
            ),
            self._unscaled.T,
            f"algorithm {algorithm}, split {split}",
        )

    def _cublaslt(self) -> dict[str, Contender]:
        """Every mode of `torch._scaled_mm`, on the weight before it was pruned."""
        x, weights, one = self.codes, self.weights, torch.ones((), device=self.codes.device)
        unscaled = x.float() @ weights.decoded

        def contender(a: torch.Tensor, b: torch.Tensor, fast: bool) -> Contender:
            return Contender(
                lambda i: torch._scaled_mm(
                    x, weights.dense[i], a, b, out_dtype=BF16, use_fast_accum=fast
                ),
                unscaled * a * b,
            )

        scalings = {"tensorwise": (one, one), "rowwise": (self.scales, weights.scales.T)}
        return {
            f"torch_{scaling}_{mode}": contender(*scales, fast=mode == "fast")
            for scaling, scales in scalings.items()
            for mode in MODES
        }
