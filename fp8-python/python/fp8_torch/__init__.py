"""FP8 quantization and GEMMs for PyTorch tensors, on NVIDIA Hopper and on the CPU.

Ops run on the current stream, allocate through PyTorch, and can be compiled and captured in a CUDA
graph. Bad input raises ValueError, and a GPU that cannot serve raises RuntimeError.
"""

from . import _calibration, _experts, _native, _serving, _training, _transformers
from ._autotune import autotune, reset_autotune
from ._batched import bmm_fp8, scaled_grouped_mm
from ._calibration import *  # noqa: F403
from ._device import check_support, compute_capability, warm_up
from ._experts import *  # noqa: F403
from ._gemm import last_backend
from ._linear import Float8Linear
from ._matmul import list_plans, scaled_mm
from ._quantize import amax, cast, count_codes, dequantize, fake_quantize, quantize, quantize_both
from ._recipe import Recipe
from ._rows import combine_rows
from ._serving import *  # noqa: F403
from ._settings import Backend
from ._sources import Gather, Granularity, LayerNorm, RmsNorm, Scaled, SiluMul
from ._sparse import (
    SparseWeight,
    list_sparse_plans,
    sparse_compress,
    sparse_decompress,
    sparse_linear,
    sparse_prune,
)
from ._training import *  # noqa: F403
from ._transformers import *  # noqa: F403
from ._weight_only import weight_only_mm

__version__: str = _native.VERSION

__all__ = [
    "Backend",
    "Float8Linear",
    "Gather",
    "Granularity",
    "LayerNorm",
    "Recipe",
    "RmsNorm",
    "Scaled",
    "SiluMul",
    "SparseWeight",
    "amax",
    "autotune",
    "bmm_fp8",
    "cast",
    "check_support",
    "combine_rows",
    "compute_capability",
    "count_codes",
    "dequantize",
    "fake_quantize",
    "last_backend",
    "list_plans",
    "list_sparse_plans",
    "quantize",
    "quantize_both",
    "reset_autotune",
    "scaled_grouped_mm",
    "scaled_mm",
    "sparse_compress",
    "sparse_decompress",
    "sparse_linear",
    "sparse_prune",
    "warm_up",
    "weight_only_mm",
]
__all__ += _calibration.__all__
__all__ += _experts.__all__
__all__ += _serving.__all__
__all__ += _training.__all__
__all__ += _transformers.__all__
