"""Converting a model for training, and the modules that quantize less than its layers would."""

from .._kept import keep_weight_codes
from .._recipe import Float8LinearConfig
from ._convert import convert_to_float8_training
from ._fused import Float8GatedMLP, Float8RmsNormLinear, shared_linear

__all__ = [
    "Float8GatedMLP",
    "Float8LinearConfig",
    "Float8RmsNormLinear",
    "convert_to_float8_training",
    "keep_weight_codes",
    "shared_linear",
]
