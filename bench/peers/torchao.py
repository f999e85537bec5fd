"""torchao's 2:4 sparse kernels."""

import importlib
from typing import Any

import torch

from operands import BF16

MODULE = "torchao"

Weight = tuple[torch.Tensor, torch.Tensor]
"""The values and the metadata."""


def compress(codes: torch.Tensor) -> Weight:
    values, metadata = _ops().to_sparse_semi_structured_cutlass_sm9x_f8(codes)
    return values, metadata


def linear(
    x: torch.Tensor, x_scales: torch.Tensor, weight: Weight, scales: torch.Tensor
) -> torch.Tensor:
    """Takes columns of scales, as ours does."""
    y: torch.Tensor = _ops().rowwise_scaled_linear_sparse_cutlass_f8f8(
        x, x_scales.view(-1), *weight, scales.view(-1), None, BF16
    )
    return y


def _ops() -> Any:
    return importlib.import_module(MODULE + ".ops")
