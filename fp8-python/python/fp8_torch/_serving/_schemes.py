"""The ways to quantize a layer for inference."""

from typing import Literal, NamedTuple, TypeAlias

from .._sources import Granularity

Activations: TypeAlias = Literal["row", "tensor", "1x128"] | None
"""The values of a layer's input that share a scale. With `None` it is not quantized."""

SchemeName: TypeAlias = Literal["row", "tensor", "block", "weight-only", "sparse"]


class Scheme(NamedTuple):
    weight: Granularity
    activations: Activations
    sparse: bool = False


SCHEMES: dict[str, Scheme] = {
    "row": Scheme("row", "row"),
    "tensor": Scheme("tensor", "tensor"),
    "block": Scheme("128x128", "1x128"),
    "weight-only": Scheme("row", None),
    "sparse": Scheme("row", "row", sparse=True),
}


def as_scheme(op: str, name: str, prune: bool = False) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"{op}: `scheme` must be one of {list(SCHEMES)}, but it is {name!r}")
    if prune and not SCHEMES[name].sparse:
        raise ValueError(f"{op}: `prune` goes with the scheme 'sparse', but `scheme` is {name!r}")
    return SCHEMES[name]
