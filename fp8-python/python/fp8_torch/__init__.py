"""FP8 quantization and GEMMs for PyTorch tensors, on NVIDIA Hopper and on the CPU.

Ops run on the current stream, allocate through PyTorch, and can be captured in a CUDA graph. They
record no gradients. Bad input raises ValueError, and a GPU that cannot serve raises RuntimeError.
"""

from ._autotune import autotune, reset_autotune
from ._matmul import list_plans, scaled_mm
from ._quantize import amax, cast, dequantize, quantize, quantize_both
from ._raw import warm_up
from ._sources import LayerNorm, RmsNorm, Scaled, SiluMul
from ._sparse import (
    SparseWeight,
    list_sparse_plans,
    sparse_compress,
    sparse_decompress,
    sparse_linear,
    sparse_prune,
)

__all__ = [
    "LayerNorm",
    "RmsNorm",
    "Scaled",
    "SiluMul",
    "SparseWeight",
    "amax",
    "autotune",
    "cast",
    "dequantize",
    "list_plans",
    "list_sparse_plans",
    "quantize",
    "quantize_both",
    "reset_autotune",
    "scaled_mm",
    "sparse_compress",
    "sparse_decompress",
    "sparse_linear",
    "sparse_prune",
    "warm_up",
]
