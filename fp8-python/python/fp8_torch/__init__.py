"""FP8 quantization and GEMMs for PyTorch tensors, on NVIDIA Hopper and on the CPU.

Ops run on the current stream, allocate through PyTorch, and can be captured in a CUDA graph. They
record no gradients. Bad input raises ValueError, and a GPU that cannot serve raises RuntimeError.
"""

from ._autotune import autotune, reset_autotune
from ._matmul import list_plans, scaled_mm
from ._quantize import amax, cast, dequantize, quantize, quantize_both
from ._raw import warm_up
from ._sources import LayerNorm, RmsNorm, Scaled, SiluMul

__all__ = [
    "LayerNorm",
    "RmsNorm",
    "Scaled",
    "SiluMul",
    "amax",
    "autotune",
    "cast",
    "dequantize",
    "list_plans",
    "quantize",
    "quantize_both",
    "reset_autotune",
    "scaled_mm",
    "warm_up",
]
