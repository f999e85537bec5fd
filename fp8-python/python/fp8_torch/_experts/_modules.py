"""Recognizes transformers' modules of stacked experts, and whether our layers compute the same."""

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}

STACKS = ("gate_up_proj", "down_proj")
"""The weights of a module of experts."""

# transformers describes a layout by these attributes. Each has the value that ours has.
_LAYOUT = {
    "has_gate": (True, "have no gate"),
    "has_bias": (False, "have biases"),
    "is_transposed": (False, "are stored transposed"),
    "is_concatenated": (True, "interleave their gate and up projections"),
    "has_post_expert_norm": (False, "end in a norm"),
}


def is_experts(module: nn.Module) -> bool:
    """Whether the module itself holds a stack of unquantized experts."""
    name = type(module).__name__.lower()
    return ("expert" in name or "moe" in name) and any(
        weight.dim() == 3 and weight.element_size() > 1
        for key, weight in module.named_parameters(recurse=False)
        if not key.endswith("_scale")
    )


def obstacle(module: nn.Module) -> str | None:
    """Why these experts must be left as they are, if they must."""
    for attribute, (ours, difference) in _LAYOUT.items():
        if getattr(module, attribute, ours) != ours:
            return f"its experts {difference}"
    # transformers gives this method to each class whose `forward` a generic one can replace.
    gate = getattr(getattr(module, "_apply_gate", None), "__name__", None)
    if gate != "_default_apply_gate" and not getattr(module, "_is_plain_gated_mlp", False):
        return "its experts are not known to be plain gated MLPs"
    if "forward" in vars(module):
        return "its `forward` has been replaced"
    weights = dict(module.named_parameters(recurse=False))
    if weights.keys() != set(STACKS):
        return f"its parameters are {list(weights)}, and not `gate_up_proj` and `down_proj`"
    if any(type(weight) is not nn.Parameter for weight in weights.values()):
        return "its weights are a subclass of tensor, as they are once sharded"
    if activation_of(module) is None:
        return "its activation is neither SiLU nor GELU"
    return None


def activation_of(module: nn.Module) -> Activation | None:
    """Goes by the values of `act_fn`, since transformers has many classes for each function."""
    function = getattr(module, "act_fn", None)
    if function is None or (isinstance(function, nn.Module) and [*function.parameters()]):
        return None
    x = torch.linspace(-12, 12, 97, dtype=torch.float32, device="cpu")
    for name, known in ACTIVATIONS.items():
        if torch.allclose(function(x.clone()), known(x), rtol=0, atol=1e-5):
            return name
    return None


def check_activation(op: str, activation: Activation) -> Activation:
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{op}: `activation` must be one of {tuple(ACTIVATIONS)}, but it is {activation!r}"
        )
    return activation
