"""The GEMM whose epilogue is the gate of an MLP."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._ops import Op
from .._quantize import BLOCK
from .._stored import ROW_ALIGNMENT
from ._modules import Activation


def scaled_gated_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_fast_accum: bool = False,
    *,
    activation: Activation = "silu",
) -> tuple[Tensor, Tensor | None]:
    """`activation(y[:, :H]) * y[:, H:]`, where `y` is what `scaled_mm` gives, but never in memory.

        codes, scales = scaled_gated_mm(x, w.T, x_scales, w_scales.T, None, torch.float8_e4m3fn)

    Args:
        input: E4M3, M×K.
        mat2: E4M3, K×2H and column-major: the gate projection, then the up projection. With 128×128
            blocks of scales, H is a multiple of 128. The other operands are those of `scaled_mm`.
        out_dtype: f16, bf16, or E4M3 with a scale for each 1×128 block.
        activation: "silu", "gelu" or "gelu_tanh".

    Returns:
        The M×H result, and its scales if it is FP8.
    """
    operands = input, mat2, scale_a, scale_b, bias
    out, scales = _GATED.new(*operands, activation, out_dtype, use_fast_accum)
    return out, scales if out_dtype.itemsize == 1 else None


def _allocate(input: Tensor, mat2: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    leading, width, dtype = input.shape[:-1], mat2.shape[-1] // 2, rest[-2]
    pitch = width + -width % (ROW_ALIGNMENT // dtype.itemsize)
    blocks = (width + BLOCK - 1) // BLOCK if dtype.itemsize == 1 else 0
    return (
        input.new_empty((*leading, pitch), dtype=dtype)[..., :width],
        input.new_empty((*leading, blocks), dtype=torch.float32),
    )


_GATED = Op(
    "scaled_gated_mm",
    "Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias, str activation, "
    "ScalarType out_dtype, bool use_fast_accum",
    _native.scaled_gated_mm,
    _allocate,
    outputs=["out", "out_scales"],
    flops=lambda input, mat2, *_: 2 * input.numel() * mat2.shape[-1],
)
