"""DeepGEMM's GEMMs, for activations in 1×128 blocks and weights in 128×128 blocks.

Each function puts the operands in DeepGEMM's layout before the timing starts. Weights are N×K or
G×N×K, and scales are shaped like their operand. DeepGEMM compiles a kernel at its first call.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from operands import BF16, E4M3, column_major, round_up

MODULE = "deep_gemm"
BLOCK = 128
# The masked kernel stores whole tiles, so an expert's rows must be a multiple of the tallest.
MASKED_ROW_MULTIPLE = 256


class Operands(NamedTuple):
    a: torch.Tensor
    a_scales: torch.Tensor
    b: Sequence[torch.Tensor]
    """Cold copies."""
    b_scales: torch.Tensor

    @classmethod
    def zeros(cls, m: int, n: int, k: int, *experts: int) -> "Operands":
        """On the GPU. They are all that compiling needs."""
        with torch.device("cuda"):
            a, b = torch.zeros(m, k, dtype=E4M3), torch.zeros(*experts, n, k, dtype=E4M3)
            b_scales = torch.zeros(*experts, n // BLOCK, k // BLOCK)
            return cls(a, torch.zeros(m, k // BLOCK), [b], b_scales)


class Grouped(NamedTuple):
    call: Callable[[int], torch.Tensor]
    rows: torch.Tensor
    """For each row of the activations, its row in the padded result."""
    codes: torch.Tensor
    """The padded activations that `call` reads."""

    def result(self) -> torch.Tensor:
        return self.call(0).flatten(0, -2)[self.rows]


def dense(operands: Operands) -> Callable[[int], torch.Tensor]:
    gemm = _load().fp8_gemm_nt
    return _bind(gemm, operands.a, operands.a_scales, operands)


def contiguous(operands: Operands, counts: Sequence[int]) -> Grouped:
    """Each expert's rows start at a multiple of the tile's height, and padding has expert -1."""
    library = _load()
    multiple = library.get_mk_alignment_for_contiguous_layout()
    a, a_scales, rows = _pad(operands, counts, [round_up(count, multiple) for count in counts])
    experts = torch.full((len(a),), -1, dtype=torch.int32)
    experts[rows] = torch.repeat_interleave(torch.tensor(counts)).int()
    gemm = library.m_grouped_fp8_gemm_nt_contiguous
    return Grouped(_bind(gemm, a, a_scales, operands, experts.to(a.device)), rows, a)


def masked(operands: Operands, counts: Sequence[int]) -> Grouped:
    """Every expert has room for the same number of rows, of which `counts` are in use."""
    gemm = _load().fp8_m_grouped_gemm_nt_masked
    capacity = round_up(max(counts), MASKED_ROW_MULTIPLE)
    a, a_scales, rows = _pad(operands, counts, [capacity] * len(counts))
    a, a_scales = (matrix.unflatten(0, (len(counts), capacity)) for matrix in (a, a_scales))
    in_use = torch.tensor(counts, dtype=torch.int32, device=a.device)
    expected_rows = max(1, -(-sum(counts) // len(counts)))
    return Grouped(_bind(gemm, a, a_scales, operands, in_use, expected_rows), rows, a)


def _load() -> Any:
    library = importlib.import_module(MODULE)
    library.set_pdl(True)
    return library


def _pad(
    operands: Operands, counts: Sequence[int], capacities: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes and the scales with zeros after each expert's rows, and where those rows went."""
    *starts, total = itertools.accumulate(capacities, initial=0)
    spans = zip(starts, counts, strict=True)
    rows = torch.cat([torch.arange(start, start + count) for start, count in spans])

    def padded(matrix: torch.Tensor) -> torch.Tensor:
        # PyTorch's indexing does not take FP8 on every device.
        source = matrix.view(torch.uint8)
        target = source.new_zeros(total, source.shape[1])
        target[rows] = source
        return target.view(matrix.dtype)

    return padded(operands.a), padded(operands.a_scales), rows


def _bind(
    gemm: Callable[..., None],
    a: torch.Tensor,
    a_scales: torch.Tensor,
    weights: Operands,
    *layout: object,
) -> Callable[[int], torch.Tensor]:
    # With scales in any other order, each call would first launch a transpose.
    activations = a, column_major(a_scales)
    out = torch.zeros(*a.shape[:-1], weights.b[0].shape[-2], dtype=BF16, device=a.device)

    def call(index: int) -> torch.Tensor:
        gemm(activations, (weights.b[index], weights.b_scales), out, *layout, compiled_dims="nk")
        return out

    return call
