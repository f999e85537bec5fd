"""What every GEMM shares."""

from collections.abc import Callable
from typing import Any

import torch

from . import _autotune, _native
from ._ops import Op
from ._settings import SETTINGS_SCHEMA, Backend, Settings


def last_backend() -> Backend | None:
    """What ran this thread's latest FP8 GEMM. It is never "auto", and "reference" on the CPU."""
    return _native.last_backend()


def product_shape(input: torch.Tensor, mat2: torch.Tensor, *_: Any) -> tuple[int, ...]:
    return *input.shape[:-1], *mat2.shape[-1:]


def gemm_op(
    name: str,
    operands: str,
    native: Callable[..., None],
    shape: Callable[..., tuple[int, ...]] = product_shape,
    default_dtype: torch.dtype | None = None,
) -> Op[torch.Tensor]:
    """An op whose arguments are `operands` and then the fields of `Settings`.

    Its result has `out_dtype`, or else `default_dtype`, or else the dtype of the first operand. It
    looks for the autotuner when it runs, so `autotune` also reaches compiled code.
    """
    out_dtype = Settings._fields.index("out_dtype") - len(Settings._fields)

    def allocate(*args: Any) -> torch.Tensor:
        first: torch.Tensor = args[0]
        return first.new_empty(shape(*args), dtype=args[out_dtype] or default_dtype)

    def tuned(*args: Any) -> None:
        native(*args, _autotune.current())

    return Op(name, f"{operands}, {SETTINGS_SCHEMA}", tuned, allocate)
