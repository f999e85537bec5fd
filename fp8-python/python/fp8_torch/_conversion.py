"""What the conversions for serving and for training share."""

from torch import nn

_NAMES_SHOWN = 3


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer whose weight is K×N."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def disable_fast_paths(model: nn.Module, name: str) -> None:
    """In inference, PyTorch's encoder would go around the layer `name`, and read its weight."""
    parts = name.split(".")
    for depth in range(len(parts)):
        # Only the checks for the fast path read either attribute.
        module = model.get_submodule(".".join(parts[:depth]))
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
