"""Random operands for the GEMM benchmarks, and their values as PyTorch alone computes them."""

import functools
from typing import Literal

import torch

import timing

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
MODES = ("fast", "precise")

Granularity = Literal["row", "1x128", "128x128"]


def normal(device: torch.device, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=BF16)


def cold(tensor: torch.Tensor, copies: int | None = None) -> list[torch.Tensor]:
    """Copies with the same strides: by default, enough that none is still in L2 at its turn."""
    return [tensor.clone() for _ in range(copies or timing.copies(tensor.nbytes))]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pad_rows(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """A copy with rows of zeros at its end."""
    padded = matrix.new_zeros(round_up(len(matrix), multiple), matrix.shape[1])
    padded[: len(matrix)] = matrix
    return padded


def column_major(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.mT.contiguous().mT


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes and a column of scales."""
    amax = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    multiplier = torch.full_like(amax, torch.finfo(E4M3).max) / amax
    return (x * multiplier).to(E4M3), 1 / multiplier


def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The f32 values of a matrix whose scaling blocks, of any extent, are all whole."""
    down, across = scales.shape
    blocks = codes.float().view(down, -1, across, codes.shape[1] // across)
    return blocks.mul_(scales[:, None, :, None]).view(codes.shape)


class Weights:
    """An N×K weight with row scales, transposed as `scaled_mm` takes it."""

    def __init__(self, n: int, k: int, device: torch.device, copies: int | None = None) -> None:
        codes, scales = quantize_rows(normal(device, n, k))
        self.cold = cold(codes.T, copies)
        self.scales = scales.T
        self.unscaled = codes.float().T


layer_weights = functools.lru_cache(maxsize=1)(Weights)
"""Shapes that follow each other with one N and K share their weights."""
