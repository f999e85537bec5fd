"""The operands of one shape of the sparse benchmark, in each candidate's own form."""

import dataclasses
import functools
from typing import Any

import torch

import fp8_torch
import operands
import timing
from checker import Candidate
from operands import BF16, cold, pad_rows
from peers import torchao
from problem import Problem
from shapes import Shape

CUSPARSELT_ROW_MULTIPLE = 16
# Half of the codes, and four bits of metadata for each group of four.
PACKED_SHARE = 5 / 8


class Weights:
    """Cold copies of an N×K weight: pruned for the sparse candidates, and whole for the dense."""

    def __init__(self, n: int, k: int, device: torch.device) -> None:
        self.copies = timing.copies(int(n * k * PACKED_SHARE))
        self.dense = operands.Weights(n, k, device, self.copies)
        self.scales = self.dense.scales.T
        self._pruned = fp8_torch.sparse_prune(self.dense.cold[0].T)
        self.unscaled = self._pruned.float().T
        ours = fp8_torch.sparse_compress(self._pruned, self.scales)
        self.ours = [dataclasses.replace(ours, packed=p) for p in cold(ours.packed, self.copies)]

    @functools.cached_property
    def torchao(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        values, metadata = torchao.compress(self._pruned)
        return list(zip(cold(values, self.copies), cold(metadata, self.copies), strict=True))

    @functools.cached_property
    def cusparselt(self) -> list[torch.Tensor]:
        return cold(torch._cslt_compress(self._pruned), self.copies)


_weights = functools.lru_cache(maxsize=1)(Weights)


class SparseProblem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.weights = _weights(shape.n, shape.k, device)
        self.dense = Problem(shape.m, self.weights.dense)
        self.codes, self.scales = self.dense.quantized()
        self._unscaled = self.codes.float() @ self.weights.unscaled
        self._scaled = self._unscaled * self.scales * self.weights.scales.T

    def plans(self, mode: str, **options: Any) -> list[str]:
        """The plans that can run it, the planner's choice first."""
        weight = self.weights.ours[0]
        return fp8_torch.list_sparse_plans(self.codes, weight, BF16, mode == "fast", **options)

    def ours(self, mode: str, **options: Any) -> Candidate:
        def call(index: int) -> torch.Tensor:
            weight = self.weights.ours[index]
            return fp8_torch.sparse_linear(
                self.codes, self.scales, weight, None, BF16, mode == "fast", **options
            )

        return Candidate(call, self._scaled, options.get("plan") or self.plans(mode, **options)[0])

    def torchao(self) -> Candidate:
        weights, scales = self.weights.torchao, self.weights.scales
        return Candidate(
            lambda i: torchao.linear(self.codes, self.scales, weights[i], scales), self._scaled
        )

    def cusparselt(self) -> Candidate:
        """With the algorithm that its own search finds. It applies no scales, and writes N×M."""
        x, weights = pad_rows(self.codes, CUSPARSELT_ROW_MULTIPLE).T, self.weights.cusparselt
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        algorithm, split, mode, _ = search(weights[0], x, None, None, BF16, False)
        return Candidate(
            lambda i: torch._cslt_sparse_mm(
                weights[i], x, out_dtype=BF16, alg_id=algorithm, split_k=split, split_k_mode=mode
            )[:, : len(self.codes)],
            self._unscaled.T,
            f"algorithm {algorithm}, split {split}",
        )
