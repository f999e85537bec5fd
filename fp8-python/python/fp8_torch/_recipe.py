"""The settings of `Float8Linear`."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, get_args

from . import _native

RecipeName: TypeAlias = Literal["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"]


@dataclass(frozen=True)
class Recipe:
    """How a layer computes its output and its gradients. It prints as its casts.

    Attributes:
        name: Which operands share a scale, and in which formats.
        fast_accum: In the forward pass, do not promote the accumulators to f32.
        emulate: Quantize as usual, but multiply in f32, slowly.
        save_quantized_input: Keep the input in FP8 for the backward pass, rather than as it came.
            That takes less memory unless something else keeps the input. The bits are the same.
    """

    name: RecipeName = "tensorwise"
    _: KW_ONLY
    fast_accum: bool = False
    emulate: bool = False
    save_quantized_input: bool = True

    def __post_init__(self) -> None:
        if self.name not in get_args(RecipeName):
            raise ValueError(
                f"Recipe: `name` must be one of {get_args(RecipeName)}, but it is {self.name!r}"
            )

    def __str__(self) -> str:
        return _native.describe_recipe(self.name)


def as_recipe(recipe: Recipe | RecipeName) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)
