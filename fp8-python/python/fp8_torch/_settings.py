"""The arguments that every GEMM's op ends with."""

from typing import Any, Literal, TypeAlias

import torch

Backend: TypeAlias = Literal["cutlass", "cublaslt", "cublas", "cudnn", "reference", "auto"]
"""Whose kernels to run. "cutlass" is ours, and "cublas" is FlashInfer's name for "cublaslt"."""


SETTINGS_SCHEMA = (
    "ScalarType? out_dtype, bool use_fast_accum, str backend, str? plan, bool overlap, "
    "bool batch_invariant, int? sm_limit"
)
SETTING_NAMES = [argument.split()[1] for argument in SETTINGS_SCHEMA.split(",")]


def flatten(
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    backend: Backend,
    plan: str | None,
    overlap: bool,
    batch_invariant: bool = False,
    sm_limit: int | None = None,
) -> tuple[Any, ...]:
    """The settings as a schema takes them. A `NamedTuple` would add 0.4 µs to each call."""
    return out_dtype, use_fast_accum, backend, plan, overlap, batch_invariant, sm_limit
