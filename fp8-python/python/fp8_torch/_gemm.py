"""What every GEMM shares."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

from . import _autotune, _native
from ._ops import Op

Backend: TypeAlias = Literal["cutlass", "cublaslt", "cudnn", "reference", "auto"]
"""Whose kernels to run. "auto" takes ours, "cutlass", on Hopper and a vendor's on other GPUs."""

SETTINGS_SCHEMA = (
    "ScalarType? out_dtype, bool use_fast_accum, str backend, str? plan, bool overlap, "
    "bool batch_invariant, int? sm_limit"
)
OUT_DTYPE = -7
"""Its index among the arguments of any GEMM."""


def last_backend() -> Backend | None:
    """What ran this thread's latest FP8 GEMM. It is never "auto", and "reference" on the CPU."""
    return _native.last_backend()


def gemm_op(
    name: str, operands: str, native: Callable[..., None], allocate: Callable[..., torch.Tensor]
) -> Op[torch.Tensor]:
    """An op whose arguments end with `SETTINGS_SCHEMA`.

    It looks for the autotuner when it runs, so `autotune` also reaches compiled code.
    """

    def tuned(*args: Any) -> None:
        native(*args, _autotune.current())

    return Op(name, f"{operands}, {SETTINGS_SCHEMA}", tuned, allocate)


def new_product(input: torch.Tensor, mat2: torch.Tensor, *others: Any) -> torch.Tensor:
    """By default it has the dtype of `input`."""
    return input.new_empty((*input.shape[:-1], *mat2.shape[-1:]), dtype=others[OUT_DTYPE])
