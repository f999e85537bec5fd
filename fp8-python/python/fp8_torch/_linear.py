"""The linear layer that trains in FP8."""

import torch
from torch import Tensor, nn

from ._decoder import Projected
from ._recipe import Float8LinearConfig, Recipe, RecipeName, as_recipe
from ._training import _kept
from ._training._gathered import GatheredWeight
from ._training._passes import linear
from ._training._projections import project


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose three products run in FP8, at any sizes and with no compiler.

    Its parameters, gradients and `state_dict` are those of `nn.Linear`. The output has the dtype
    of the input, or that of autocast. It takes DTensors, as `parallelize_module` makes them.
    `config` is torchao's spelling of `recipe`, and takes its place.
    """

    _position: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | RecipeName = "tensorwise",
        config: Float8LinearConfig | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = as_recipe(recipe)
        if config is not None:
            self._configure(config)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, recipe: Recipe | RecipeName = "tensorwise"
    ) -> "Float8Linear":
        """A new layer that shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", recipe=recipe)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    @classmethod
    def from_float(cls, mod: nn.Linear, config: Float8LinearConfig | None = None) -> "Float8Linear":
        """`from_linear`, as torchao spells it."""
        layer = cls.from_linear(mod)
        layer._configure(config or Float8LinearConfig())
        return layer

    def _configure(self, config: Float8LinearConfig) -> None:
        self.recipe = as_recipe(config)
        if config.enable_fsdp_float8_all_gather:
            from ._training._fsdp import gather_in_fp8

            gather_in_fp8([self])

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, recipe = self.weight, self.bias, self.recipe
        if type(weight) is nn.Parameter and type(input) is Tensor and not _kept.is_open:
            return linear(input, weight, bias, recipe)
        if isinstance(input, Projected):
            return input.outputs[self._position]
        if is_distributed(weight) or is_distributed(input):
            from ._training._parallel import parallel_linear

            return parallel_linear(input, weight, bias, recipe)
        is_parameter = isinstance(weight, nn.Parameter)
        if isinstance(weight, GatheredWeight) or (_kept.is_open and is_parameter):
            return project(input, [(weight, bias)], recipe, [is_parameter])[0]
        return linear(input, weight, bias, recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, casts={self.recipe}"


def is_distributed(tensor: object) -> bool:
    """Whether this is a DTensor, without the cost of importing that class."""
    return hasattr(tensor, "device_mesh")
