"""FP8 quantization and GEMMs for PyTorch tensors, on NVIDIA GPUs and on the CPU.

Ops run on the current stream, allocate through PyTorch, and can be compiled and captured in a CUDA
graph. Bad input raises ValueError, and a GPU that cannot serve raises RuntimeError.
"""

from . import _native
from ._autotune import autotune, reset_autotune
from ._batched import bmm_fp8, scaled_grouped_mm
from ._calibration._convert import calibrate
from ._calibration._report import CalibrationReport
from ._calibration._training import convert_to_sparse_training
from ._device import check_support, compute_capability, warm_up
from ._experts._frozen import FrozenExperts
from ._experts._grouped import grouped_linear, grouped_weight_codes
from ._experts._routing import Routing, route
from ._experts._training import Float8Experts
from ._gemm import last_backend
from ._linear import Float8Linear
from ._matmul import list_plans, scaled_mm
from ._quantize import amax, cast, count_codes, dequantize, fake_quantize, quantize, quantize_both
from ._recipe import Float8LinearConfig, Recipe
from ._rows import combine_rows
from ._serving._convert import Conversion, quantize_
from ._serving._linear import FrozenLinear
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
from ._training._convert import convert_to_float8_training
from ._training._fused import Float8GatedMLP, Float8RmsNormLinear, shared_linear
from ._training._kept import keep_weight_codes
from ._transformers import from_pretrained, save_pretrained
from ._weight_only import weight_only_mm

__version__: str = _native.VERSION

__all__ = [
    "Backend",
    "CalibrationReport",
    "Conversion",
    "Float8Experts",
    "Float8GatedMLP",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8RmsNormLinear",
    "FrozenExperts",
    "FrozenLinear",
    "Gather",
    "Granularity",
    "LayerNorm",
    "Recipe",
    "RmsNorm",
    "Routing",
    "Scaled",
    "SiluMul",
    "SparseWeight",
    "amax",
    "autotune",
    "bmm_fp8",
    "calibrate",
    "cast",
    "check_support",
    "combine_rows",
    "compute_capability",
    "convert_to_float8_training",
    "convert_to_sparse_training",
    "count_codes",
    "dequantize",
    "fake_quantize",
    "from_pretrained",
    "grouped_linear",
    "grouped_weight_codes",
    "keep_weight_codes",
    "last_backend",
    "list_plans",
    "list_sparse_plans",
    "quantize",
    "quantize_",
    "quantize_both",
    "reset_autotune",
    "route",
    "save_pretrained",
    "scaled_grouped_mm",
    "scaled_mm",
    "shared_linear",
    "sparse_compress",
    "sparse_decompress",
    "sparse_linear",
    "sparse_prune",
    "warm_up",
    "weight_only_mm",
]
