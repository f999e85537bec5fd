"""Keeps PyTorch's transformer encoder from going around converted layers."""

from collections.abc import Iterable

from torch import nn


def disable_fast_paths(model: nn.Module, converted: Iterable[nn.Module]) -> None:
    """In inference, an encoder layer would pass the weights of its layers to one fused op."""
    known = set(converted)
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if not is_encoder or known.isdisjoint(module.modules()):
            continue
        # Only the checks for the fast path read either attribute.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
