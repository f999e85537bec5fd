"""What every GEMM shares."""

import math
from collections.abc import Callable
from typing import Any

import torch

from . import _autotune, _native
from ._autograd import Gradient
from ._ops import Op, empty
from ._settings import SETTING_NAMES, SETTINGS_SCHEMA, Backend


def last_backend() -> Backend | None:
    """What ran this thread's latest FP8 GEMM. It is never "auto", and "reference" on the CPU."""
    return _native.last_backend()


def gemm_op(
    name: str,
    operands: str,
    native: Callable[..., None],
    shape: Callable[..., tuple[int, ...]] | None = None,
    default_dtype: torch.dtype | None = None,
    gradient: Gradient = "warn",
    flops: Callable[..., int] | None = None,
) -> Op[torch.Tensor]:
    """An op whose arguments are `operands` and then those of `SETTINGS_SCHEMA`.

    Its result has `out_dtype`, or else `default_dtype`, or else the dtype of the first operand. By
    default it is shaped like the matrix product of the first two. The op looks for the autotuner
    when it runs, so `autotune` also reaches compiled code. By default, `flops` counts one dot
    product along the first operand's last axis for each element of the result.
    """
    out_dtype = SETTING_NAMES.index("out_dtype") - len(SETTING_NAMES)

    def sizes(*args: Any) -> tuple[int, ...]:
        return shape(*args) if shape else (*args[0].shape[:-1], *args[1].shape[-1:])

    def allocate(*args: Any) -> torch.Tensor:
        first: torch.Tensor = args[0]
        return empty(first, sizes(*args), args[out_dtype] or default_dtype or first.dtype)

    def count(*args: Any) -> int:
        return 2 * math.prod((*sizes(*args), *args[0].shape[-1:]))

    def tuned(*args: Any) -> None:
        native(*args, _autotune.current())

    schema = f"{operands}, {SETTINGS_SCHEMA}"
    return Op(name, schema, tuned, allocate, gradient=gradient, flops=flops or count)


def padded(input: torch.Tensor, mat2: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both operands, with zeros along K up to a multiple of 16. Their scales stay as they are."""
    if not (isinstance(input, torch.Tensor) and isinstance(mat2, torch.Tensor)):
        return input, mat2
    # The op reports operands that do not fit, with the sizes that its caller gave.
    if mat2.dim() < 2 or input.shape[-1:] != mat2.shape[-2:-1] or mat2.shape[-2] % 16 == 0:
        return input, mat2
    return _pad_rows(input), _pad_rows(mat2.mT).mT


def _pad_rows(x: torch.Tensor) -> torch.Tensor:
    # PyTorch cannot pad FP8 on every device, and in each format a byte of zero is zero.
    values = x.view(torch.uint8) if x.itemsize == 1 else x
    return torch.nn.functional.pad(values, (0, -x.shape[-1] % 16)).contiguous().view(x.dtype)
