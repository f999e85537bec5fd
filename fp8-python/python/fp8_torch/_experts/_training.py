"""The layer of experts that trains in FP8."""

import dataclasses

import torch
from torch import Tensor, nn

from .._recipe import Recipe, RecipeName, as_recipe
from ._grouped import RECIPES, grouped_linear
from ._modules import ACTIVATIONS, Activation, check_activation
from ._routing import route


class Float8Experts(nn.Module):
    """A mixture of gated MLPs whose products run in FP8, forward and backward.

    Its parameters and its `forward` are those of transformers' experts: `gate_up_proj` is E×2H×K,
    with each gate before its up projection, and `down_proj` is E×K×H. Gradients also reach
    `top_k_weights`, and so the router. Nothing synchronizes with the host.

    Experts have the recipes "rowwise" and "blockwise", and take any other for "rowwise".
    """

    _is_plain_gated_mlp = True

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        recipe: Recipe | RecipeName = "rowwise",
    ) -> None:
        super().__init__()

        def stack(n: int, k: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, n, k, device=device, dtype=dtype))

        self.gate_up_proj = stack(2 * intermediate_size, hidden_size)
        self.down_proj = stack(hidden_size, intermediate_size)
        self.act_fn = ACTIVATIONS[check_activation("Float8Experts", activation)]
        self.recipe = _for_experts(recipe)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes each matrix as `nn.Linear` does."""
        for weight in self.gate_up_proj, self.down_proj:
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The arguments are those of `FrozenExperts.forward`."""
        if top_k_index.shape[:-1] != hidden_states.shape[:-1]:
            raise ValueError(
                "Float8Experts: `top_k_index` must have a row for each token of `hidden_states`, "
                f"but they are {list(top_k_index.shape)} and {list(hidden_states.shape)}"
            )
        routing = route(top_k_index, len(self.down_proj))
        rows = routing.dispatch(hidden_states)
        gate, up = grouped_linear(rows, self.gate_up_proj, routing.offs, self.recipe).chunk(2, -1)
        rows = grouped_linear(self.act_fn(gate) * up, self.down_proj, routing.offs, self.recipe)
        return routing.combine(rows, top_k_weights).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down_proj.shape
        return f"{experts=}, {hidden=}, {intermediate=}, casts={self.recipe}"


def convert_experts(module: nn.Module, recipe: Recipe | RecipeName) -> None:
    """Turns experts that have no `obstacle` into `Float8Experts`, in place."""
    recipe = _for_experts(recipe)
    module.__class__ = Float8Experts
    assert isinstance(module, Float8Experts)
    module.recipe = recipe


def _for_experts(recipe: Recipe | RecipeName) -> Recipe:
    recipe = as_recipe(recipe)
    return recipe if recipe.name in RECIPES else dataclasses.replace(recipe, name="rowwise")
