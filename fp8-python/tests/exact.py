"""Operands whose products are exact on any device, under any plan."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
F32, BF16 = torch.float32, torch.bfloat16


def codes(*shape, device, dtype=E4M3):
    """Small integers."""
    return torch.randint(-2, 3, shape, device=device).float().to(dtype)


def scales(*shape, device):
    """Powers of two."""
    return torch.tensor([0.25, 0.5, 1, 2, 4], device=device)[torch.randint(5, shape)]


def values(codes, scales, block=(1, 1)):
    """`codes * scales` in f64. Scales broadcast, or each covers a block of the last two axes."""
    for axis, extent in zip((-2, -1), block, strict=True):
        if extent > 1:
            scales = scales.repeat_interleave(extent, axis).narrow(axis, 0, codes.shape[axis])
    return codes.double() * scales
