"""The backward passes of RMSNorm and SiLU-multiply, which recompute their values as they cast.

The forward pass fuses those values with a cast and never stores them, so the weight's gradient
needs them again. Where the GPU's kernel does not apply, PyTorch's ops give the values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._ops import Op
from .._quantize import Quantized, new_quantized
from ._operands import CASTS, Cast, quantize_as, quantize_matrix


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(norms.square() / x.shape[-1] + eps)


def normalize(x: Tensor, inverse: Tensor, gain: Tensor | None) -> Tensor:
    """In f32."""
    return x * inverse if gain is None else x * inverse * gain


def norm_gradients(
    gradient: Tensor, x: Tensor, inverse: Tensor, gain: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Those of `x` and `gain`."""
    if x.is_cuda and gain is not None and gain.dtype == x.dtype and x.shape[0] > 0:
        backward = torch.ops.aten._fused_rms_norm_backward
        for_x, for_gain = backward(gradient, x, [x.shape[1]], inverse, gain, [True, True])
        return for_x, for_gain
    unit, gradient = x * inverse, gradient.float()
    scaled = gradient if gain is None else gradient * gain
    for_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    return for_x.to(x.dtype), None if gain is None else (gradient * unit).sum(0).to(gain.dtype)


def gated_values(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`silu(gate) * up`, and the gradients of `gate` and `up`."""
    silu = torch.nn.functional.silu(gate)
    return silu * up, torch.ops.aten.silu_backward(gradient * up, gate), gradient * silu


def _new(x: Tensor, cast: Cast | None, transpose: bool) -> tuple[Tensor, Tensor]:
    assert cast is not None
    return new_quantized(x, "plain", None, None, 0.0, cast.dtype, cast.granularity, transpose)


def _new_gated(gradient: Tensor, gate: Tensor, _up: Tensor, recipe: str) -> tuple[Tensor, ...]:
    casts = CASTS[recipe]
    sides = [(casts.input_t, True), *[(casts.gradient, False), (casts.gradient_t, True)] * 2]
    return tuple(tensor for side in sides for tensor in _new(gate, *side))


def _suits_kernel(x: Tensor, *others: Tensor | None) -> bool:
    return (
        x.is_cuda
        and x.itemsize == 2
        and x.numel() > 0
        and x.shape[1] % 8 == 0
        and all(t is None or (t.is_contiguous() and t.data_ptr() % 16 == 0) for t in (x, *others))
    )


def _copy(outputs: Sequence[Tensor], made: Sequence[Quantized | None]) -> None:
    parts = [tensor for pair in made for tensor in pair or ()]
    for out, tensor in zip(outputs, parts, strict=True):
        out.copy_(tensor)


def _quantize_normalized(
    codes: Tensor, scales: Tensor, x: Tensor, inverse: Tensor, gain: Tensor | None, recipe: str
) -> None:
    cast = CASTS[recipe].input_t
    assert cast is not None
    if _suits_kernel(x, gain):
        _native.quantize_backward([codes, scales], x, inverse, gain, *cast[1:])
    else:
        _copy([codes, scales], [quantize_as(normalize(x, inverse, gain), cast, True)])


def _quantize_gated(*args: Any) -> None:
    *outputs, gradient, gate, up, recipe = args
    casts = CASTS[recipe]
    if _suits_kernel(gate, up, gradient):
        # In each recipe, these casts differ only in their formats.
        _native.quantize_backward(outputs, gate, up, gradient, *casts.gradient[1:])
        return
    hidden, *gradients = gated_values(gradient.float(), gate.float(), up.float())
    made = [quantize_matrix(hidden, None, casts.input_t)[1]]
    for x in gradients:
        made += quantize_matrix(x, casts.gradient, casts.gradient_t)
    _copy(outputs, made)


NORMALIZED = Op(
    "quantize_normalized",
    "Tensor x, Tensor inverse_rms, Tensor? gain, str recipe",
    _quantize_normalized,
    lambda x, _inverse, _gain, recipe: _new(x, CASTS[recipe].input_t, True),
    outputs=["codes", "scales"],
)
"""The transpose of `normalize`, for the weight's gradient."""

GATED = Op(
    "quantize_gated_backward",
    "Tensor gradient, Tensor gate, Tensor up, str recipe",
    _quantize_gated,
    _new_gated,
    outputs=[
        f"{name}_{part}"
        for name in ("hidden_t", "gate", "gate_t", "up", "up_t")
        for part in ("codes", "scales")
    ],
)
"""`gated_values` in FP8: the transpose of the first, and both orientations of each gradient."""
