"""Opening a GPU ahead of time. Once open, it is shared by the whole process."""

import torch

from . import _native


def warm_up(device: torch.device | str | int = "cuda") -> None:
    """Opens a GPU and loads every kernel, so that no later call or capture pays for it.

    Call it, or any op, before the first capture of a CUDA graph.
    """
    _native.warm_up(torch.empty(0, device=device))
