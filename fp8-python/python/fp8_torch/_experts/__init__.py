"""Mixture-of-experts layers, for serving and for training."""

from ._frozen import FrozenExperts
from ._gated import scaled_gated_mm
from ._grouped import grouped_linear, grouped_weight_codes
from ._modules import activation_of as activation_of
from ._modules import is_experts as is_experts
from ._modules import obstacle as obstacle
from ._routing import Routing, route
from ._training import Float8Experts
from ._training import convert_experts as convert_experts

__all__ = [
    "Float8Experts",
    "FrozenExperts",
    "Routing",
    "grouped_linear",
    "grouped_weight_codes",
    "route",
    "scaled_gated_mm",
]
