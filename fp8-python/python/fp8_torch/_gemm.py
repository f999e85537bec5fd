"""What every GEMM shares."""

from collections.abc import Callable
from typing import Any

import torch

from . import _autotune, _native
from ._ops import Op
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
) -> Op[torch.Tensor]:
    """An op whose arguments are `operands` and then those of `SETTINGS_SCHEMA`.

    Its result has `out_dtype`, or else `default_dtype`, or else the dtype of the first operand. By
    default it is shaped like the matrix product of the first two. The op looks for the autotuner
    when it runs, so `autotune` also reaches compiled code.
    """
    out_dtype = SETTING_NAMES.index("out_dtype") - len(SETTING_NAMES)

    def allocate(*args: Any) -> torch.Tensor:
        first: torch.Tensor = args[0]
        sizes = shape(*args) if shape else (*first.shape[:-1], *args[1].shape[-1:])
        return first.new_empty(sizes, dtype=args[out_dtype] or default_dtype)

    def tuned(*args: Any) -> None:
        native(*args, _autotune.current())

    return Op(name, f"{operands}, {SETTINGS_SCHEMA}", tuned, allocate)
