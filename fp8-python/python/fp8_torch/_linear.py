"""The linear layer that trains in FP8, and the conversion of a model to it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from ._linear_passes import linear
from ._recipe import Recipe, RecipeName, as_recipe

Model = TypeVar("Model", bound=nn.Module)


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose three products run in FP8, at any sizes and with no compiler.

    Its parameters, gradients and `state_dict` are those of `nn.Linear`. The output has the dtype
    of the input, or that of autocast.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | RecipeName = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = as_recipe(recipe)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, recipe: Recipe | RecipeName = "tensorwise"
    ) -> "Float8Linear":
        """A new layer that shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", recipe=recipe)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, casts={self.recipe}"


def convert_to_float8_training(
    model: Model,
    recipe: Recipe | RecipeName = "tensorwise",
    filter: Callable[[nn.Linear, str], bool] | None = None,
) -> Model:
    """Turns the linear layers of `model` into `Float8Linear` in place, and returns it.

        convert_to_float8_training(model, "rowwise", lambda layer, name: name != "lm_head")

    Each layer stays the same object, so its parameters, hooks and ties are kept. Other subclasses
    of `nn.Linear` may compute something else, and are left alone.

    Args:
        model: A module, or a lone layer. Convert it before wrapping, sharding or compiling it.
        recipe: A `Recipe`, or the name of one.
        filter: Sees each layer and its dotted name, and says whether to convert it.

    Raises:
        ValueError: There is no such recipe, `model` is a linear layer that has children, or a
            layer's `forward` has been replaced, as Accelerate does. Nothing is converted then.
    """
    recipe = as_recipe(recipe)
    if isinstance(model, nn.Linear) and (children := [name for name, _ in model.named_children()]):
        raise ValueError(
            "convert_to_float8_training: a `model` that is itself a linear layer must have no "
            f"children, but it has {children}"
        )
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (nn.Linear, Float8Linear) and (filter is None or filter(layer, name))
    }
    for name, layer in layers.items():
        if type(layer) is nn.Linear and "forward" in vars(layer):
            raise ValueError(
                f"convert_to_float8_training: layer {name!r} has a `forward` of its own, which "
                "would still not use FP8; convert it before that is set, or filter it out"
            )
    for layer in layers.values():
        layer.__class__ = Float8Linear
        layer.recipe = recipe
    return model
