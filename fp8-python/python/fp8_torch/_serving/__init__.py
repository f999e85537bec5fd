"""Models for inference: the frozen layer, and the conversion to it."""

from ._convert import Conversion, quantize_
from ._convert import replace_ as replace_
from ._find import find_experts as find_experts
from ._find import find_layers as find_layers
from ._fuse import fuse_ as fuse_
from ._linear import FrozenLinear
from ._schemes import SCHEMES as SCHEMES
from ._weights import dense_weight as dense_weight

__all__ = ["Conversion", "FrozenLinear", "quantize_"]
