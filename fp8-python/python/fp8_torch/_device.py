"""Opening a GPU, and asking what it can do. Once open, it is shared by the whole process."""

import torch

from . import _native
from ._settings import Backend
from ._sources import Granularity


def warm_up(device: torch.device | str | int = "cuda") -> None:
    """Opens a GPU and loads every kernel, so that no later call or capture pays for it.

    Call it, or any op, before the first capture of a CUDA graph.
    """
    _native.warm_up(torch.empty(0, device=device))


def _empty_on(device: torch.device | str | int | None) -> torch.Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=device)


def compute_capability(device: torch.device | str | int | None = None) -> tuple[int, int] | None:
    """That of a GPU, such as (8, 9) for Ada, or None for the CPU. The default is the current GPU.

    Raises:
        RuntimeError: The GPU is older than Ampere, or this build has no code for it.
    """
    return _native.compute_capability(_empty_on(device))


def check_support(
    m: int,
    n: int,
    k: int,
    input_dtype: torch.dtype,
    weight_dtype: torch.dtype = torch.float8_e4m3fn,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    weight_granularity: Granularity = "row",
    backend: Backend = "auto",
    device: torch.device | str | int | None = None,
) -> None:
    """Checks that a device can run an M×N×K GEMM. With a 16-bit input, that is `weight_only_mm`.

    Raises:
        ValueError: No device takes such a GEMM.
        RuntimeError: This device or this back end does not. The message says why.
    """
    if min(m, n, k) < 0:
        raise ValueError(f"check_support: no size may be negative, but they are {m}×{n}×{k}")
    dtypes = input_dtype, weight_dtype, out_dtype
    _native.check_support(_empty_on(device), (m, n, k), dtypes, weight_granularity, backend)
