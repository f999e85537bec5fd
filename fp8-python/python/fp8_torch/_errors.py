"""The exception for a full device. The native module raises it too."""

import torch


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """PyTorch's allocator or the library's own has no room. A handler for either catches it."""
