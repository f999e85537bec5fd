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
        _check_name("Recipe", "name", self.name)

    def __str__(self) -> str:
        return _native.describe_recipe(self.name)


@dataclass(frozen=True, kw_only=True)
class Float8LinearConfig:
    """torchao's spelling of a `Recipe`. As there, the forward pass accumulates fast.

    Attributes:
        recipe_name: The `name` of the recipe.
        enable_fsdp_float8_all_gather: Make `fully_shard` gather the weights in FP8.
        pad_inner_dim: Changes nothing, since the layer takes any sizes.
        emulate: Quantize as usual, but multiply in f32, slowly.
        force_recompute_fp8_weight_in_bwd: Changes nothing, since the layer always does.
    """

    recipe_name: RecipeName = "tensorwise"
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False

    def __post_init__(self) -> None:
        _check_name("Float8LinearConfig", "recipe_name", self.recipe_name)
        if self.enable_fsdp_float8_all_gather:
            check_gathering("Float8LinearConfig", self.recipe_name)

    @staticmethod
    def from_recipe_name(recipe_name: RecipeName) -> "Float8LinearConfig":
        return Float8LinearConfig(recipe_name=recipe_name)


def _check_name(op: str, argument: str, name: object) -> None:
    if name not in get_args(RecipeName):
        raise ValueError(
            f"{op}: `{argument}` must be one of {get_args(RecipeName)}, but it is {name!r}"
        )


def check_gathering(op: str, name: RecipeName) -> None:
    if name not in ("tensorwise", "blockwise"):
        raise ValueError(
            f"{op}: an all-gather in FP8 needs scales that also serve the weight's transpose, "
            f'but those of {name!r} do not; use "tensorwise" or "blockwise", or gather plainly'
        )


def as_recipe(recipe: Recipe | RecipeName | Float8LinearConfig) -> Recipe:
    if isinstance(recipe, Float8LinearConfig):
        return Recipe(recipe.recipe_name, fast_accum=True, emulate=recipe.emulate)
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)
