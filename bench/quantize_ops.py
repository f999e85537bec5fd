"""The quantize ops of the benchmark: how to call ours, and the same formula in PyTorch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fp8_torch
from fp8_torch import LayerNorm, RmsNorm, Scaled, SiluMul, quantize, quantize_both

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
LARGEST_E5M2_CODE = 0x7B
BLOCK = 128
EPSILON = 1e-5


class Operands(NamedTuple):
    """All that any op reads. `second` is a residual or the `up` of SiLU-multiply."""

    x: Tensor
    second: Tensor
    codes: Tensor
    row_scales: Tensor
    weight: Tensor
    bias: Tensor
    factor: Tensor

    @classmethod
    def random(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Operands":
        x, second = (torch.randn(*shape, dtype=dtype, device=device) for _ in range(2))
        weight, bias = (torch.randn(shape[-1], dtype=dtype, device=device) for _ in range(2))
        row_scales = torch.rand(*shape[:-1], 1, device=device) + 0.5
        factor = torch.full((), 0.2, device=device)
        return cls(x, second, x.to(torch.float8_e5m2), row_scales, weight, bias, factor)


Form = Callable[[Operands], Sequence[Tensor]]
"""One way to compute an op. The forms of an op return the same tensors, in the same order."""


class Op(NamedTuple):
    ours: Form
    formula: Form
    moved: int
    """The bytes that must be read and written for each element of a 16-bit input."""
    single_pass: bool = True


def saturate(values: Tensor) -> Tensor:
    return values.clamp(-LARGEST, LARGEST).to(E4M3)


def dynamic(values: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    values = values.float()
    multiplier = LARGEST / values.abs().amax(axes, keepdim=True).clamp(min=1e-12)
    return saturate(values * multiplier), 1 / multiplier


def per_row(values: Tensor) -> tuple[Tensor, Tensor]:
    return dynamic(values, (-1,))


def per_block(values: Tensor, height: int = 1) -> tuple[Tensor, Tensor]:
    rows, cols = values.shape
    height, width = min(height, rows), min(BLOCK, cols)
    codes, scales = dynamic(values.reshape(rows // height, height, cols // width, width), (1, 3))
    return codes.reshape(rows, cols), scales


def both(form: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, ...]:
    return *form(x), *(result.contiguous() for result in form(x.t()))


def delayed(values: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    return saturate(values.float() * multiplier), values.abs().amax().float()


def layer_norm(t: Operands) -> Tensor:
    x, weight, bias = t.x.float(), t.weight.float(), t.bias.float()
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * weight.float()


def add_rms_norm(t: Operands) -> tuple[Tensor, ...]:
    total = t.x + t.second
    return *per_row(rms_norm(total, t.weight)), total


def silu_mul(t: Operands) -> Tensor:
    return functional.silu(t.x.float()) * t.second.float()


def count_ends(codes: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = codes.view(torch.uint8) & 0x7F
    return (magnitudes == 0).sum(), (magnitudes == LARGEST_E5M2_CODE).sum()


def our_delayed(source: Tensor | LayerNorm, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    amax = torch.empty_like(multiplier)
    return quantize(source, multiplier=multiplier, amax_out=amax)[0], amax


def our_add_rms_norm(t: Operands) -> tuple[Tensor, ...]:
    total = torch.empty_like(t.x)
    return *quantize(RmsNorm(t.x, t.weight, EPSILON, t.second, total), E4M3, "row"), total


LAYER_NORM = "layer-norm-amax"

OPS = {
    "cast": Op(lambda t: [fp8_torch.cast(t.x, E4M3)], lambda t: [saturate(t.x)], 3),
    "amax": Op(lambda t: [fp8_torch.amax(t.x)], lambda t: [t.x.abs().amax().float()], 2),
    "multiplier-amax": Op(
        lambda t: our_delayed(t.x, t.factor), lambda t: delayed(t.x, t.factor), 3
    ),
    "given-scale": Op(
        lambda t: quantize(t.x, scale=t.factor)[:1], lambda t: [saturate(t.x.float() / t.factor)], 3
    ),
    "tensor": Op(lambda t: quantize(t.x), lambda t: dynamic(t.x, (0, 1)), 5, single_pass=False),
    "row": Op(lambda t: quantize(t.x, E4M3, "row"), lambda t: per_row(t.x), 3),
    "column": Op(
        lambda t: quantize(t.x, E4M3, "column"), lambda t: dynamic(t.x, (0,)), 5, single_pass=False
    ),
    "groups": Op(lambda t: quantize(t.x, E4M3, "1x128"), lambda t: per_block(t.x), 3),
    "blocks": Op(lambda t: quantize(t.x, E4M3, "128x128"), lambda t: per_block(t.x, BLOCK), 3),
    "transpose": Op(
        lambda t: quantize(t.x, multiplier=t.factor, transpose=True)[:1],
        lambda t: [saturate(t.x.float() * t.factor).t().contiguous()],
        3,
    ),
    "both-rows": Op(
        lambda t: sum(quantize_both(t.x, E4M3, "row"), ()),
        lambda t: both(per_row, t.x),
        6,
        single_pass=False,
    ),
    "both-groups": Op(
        lambda t: sum(quantize_both(t.x, E4M3, "1x128"), ()), lambda t: both(per_block, t.x), 4
    ),
    LAYER_NORM: Op(
        lambda t: our_delayed(LayerNorm(t.x, t.weight, t.bias, EPSILON), t.factor),
        lambda t: delayed(layer_norm(t), t.factor),
        3,
    ),
    "rms-norm-row": Op(
        lambda t: quantize(RmsNorm(t.x, t.weight, EPSILON), E4M3, "row"),
        lambda t: per_row(rms_norm(t.x, t.weight)),
        3,
    ),
    "add-rms-norm-row": Op(our_add_rms_norm, add_rms_norm, 7),
    "silu-row": Op(
        lambda t: quantize(SiluMul(t.x, t.second), E4M3, "row"), lambda t: per_row(silu_mul(t)), 5
    ),
    "silu-groups": Op(
        lambda t: quantize(SiluMul(t.x, t.second), E4M3, "1x128"),
        lambda t: per_block(silu_mul(t)),
        5,
    ),
    "requantize": Op(
        lambda t: quantize(Scaled(t.codes, t.row_scales, "row"), E4M3, "1x128"),
        lambda t: per_block(t.codes.float() * t.row_scales),
        2,
    ),
    "dequantize": Op(
        lambda t: [fp8_torch.dequantize(t.codes, t.row_scales, "row", t.x.dtype)],
        lambda t: [(t.codes.float() * t.row_scales).to(t.x.dtype)],
        3,
    ),
    "count": Op(
        lambda t: fp8_torch.count_codes(t.codes).unbind(), lambda t: count_ends(t.codes), 1
    ),
}
