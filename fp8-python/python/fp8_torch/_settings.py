"""The arguments that every GEMM's op ends with."""

from typing import Literal, NamedTuple, TypeAlias

import torch

Backend: TypeAlias = Literal["cutlass", "cublaslt", "cudnn", "reference", "auto"]
"""Whose kernels to run. "auto" takes ours, "cutlass", on Hopper and a vendor's on other GPUs."""


class Settings(NamedTuple):
    """A schema has no structs, so these are spread into an op's last arguments."""

    out_dtype: torch.dtype | None
    use_fast_accum: bool
    backend: Backend
    plan: str | None
    overlap: bool
    batch_invariant: bool = False
    sm_limit: int | None = None


SETTINGS_SCHEMA = (
    "ScalarType? out_dtype, bool use_fast_accum, str backend, str? plan, bool overlap, "
    "bool batch_invariant, int? sm_limit"
)
