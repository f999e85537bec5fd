"""FP8 quantization and GEMMs for PyTorch tensors, on NVIDIA Hopper and on the CPU.

Ops run on the current stream, allocate through PyTorch, and can be captured in a CUDA graph. They
record no gradients. Bad input raises ValueError, and a GPU that cannot serve raises RuntimeError.
"""

from ._matmul import list_plans, scaled_mm
from ._raw import warm_up

__all__ = ["list_plans", "scaled_mm", "warm_up"]
