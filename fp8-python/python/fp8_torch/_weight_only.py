"""The GEMM whose activations are not quantized."""

from typing import Any

import torch

from . import _native
from ._gemm import gemm_op, padded
from ._ops import apply, needs_gradient
from ._quantize import dequantize
from ._settings import Backend, flatten


def weight_only_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: torch.Tensor | None = None,
    pad_k: bool = False,
    backend: Backend = "auto",
    plan: str | None = None,
    overlap: bool = True,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> torch.Tensor:
    """`(input @ mat2) * scale_b + bias`, for an `input` of f16 or bf16 and an FP8 weight.

        y = weight_only_mm(x, w.T, w_scales.T)

    `scale_b` is one element, 1×N, or ⌈K/128⌉×⌈N/128⌉ for 128×128 blocks. Like the weight, it is
    transposed. The other arguments, and the errors, are those of `scaled_mm`.
    Without `out`, gradients reach `input` and `bias`, so adapters can train on a frozen weight.
    """
    if pad_k:
        input, mat2 = padded(input, mat2)
    settings = flatten(out_dtype, False, backend, plan, overlap, batch_invariant, sm_limit)
    if out is None and needs_gradient(input, bias):
        return apply(_Frozen, input, mat2, scale_b, bias, settings)
    return _WEIGHT_ONLY(out, input, mat2, scale_b, bias, *settings)


def _dequantize_weight(
    mat2: torch.Tensor, scale_b: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The N×K weight. As in the forward pass, the first granularity whose shape fits applies."""
    if scale_b.numel() == 1:
        return dequantize(mat2.T, scale_b.reshape(1, 1), "tensor", dtype)
    is_per_row = scale_b.shape == (1, mat2.shape[1])
    return dequantize(mat2.T, scale_b.T.contiguous(), "row" if is_per_row else "128x128", dtype)


class _Frozen(torch.autograd.Function):
    op = "weight_only_mm"

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        mat2: torch.Tensor,
        scale_b: torch.Tensor,
        bias: torch.Tensor | None,
        settings: tuple[Any, ...],
    ) -> torch.Tensor:
        result = _WEIGHT_ONLY.new(input, mat2, scale_b, bias, *settings)
        ctx.save_for_backward(mat2, scale_b)
        ctx.dtype, ctx.bias_shape = input.dtype, None if bias is None else bias.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        mat2, scale_b = ctx.saved_tensors
        for_input = for_bias = None
        if ctx.needs_input_grad[0]:
            # A gradient may lie beyond f16's range though its product with the weight does not.
            is_wider = ctx.dtype == torch.float16 and gradient.dtype != ctx.dtype
            dtype = torch.float32 if is_wider else ctx.dtype
            weight = _dequantize_weight(mat2, scale_b, dtype)
            for_input = (gradient.to(dtype) @ weight).to(ctx.dtype)
        if ctx.needs_input_grad[3]:
            rows = torch.atleast_2d(gradient).flatten(0, -2)
            for_bias = rows.sum(0, dtype=torch.float32).view(ctx.bias_shape)
        return for_input, None, None, for_bias, None


_WEIGHT_ONLY = gemm_op(
    "weight_only_mm",
    "Tensor input, Tensor mat2, Tensor scale_b, Tensor? bias",
    _native.weight_only_mm,
    gradient="refuse",
)
