"""The weights of layers that are not quantized yet."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._conversion import is_conv1d


def dense_weight(layer: nn.Module) -> Tensor:
    """The N×K view of a linear layer's weight."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.T if is_conv1d(layer) else weight


def check_layer(op: str, name: str, layer: nn.Module, sparse: bool = False) -> None:
    """Checks that a linear layer or a stack of experts can be quantized."""
    subject = f"{op}: the weight of layer {name!r}"
    is_linear = hasattr(layer, "weight")
    for weight in [dense_weight(layer)] if is_linear else layer.parameters():
        if weight.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{subject} must be on the CPU or a GPU, but it is on {weight.device}; load the "
                "model with no offloading, on the CPU if it is too large for the GPU"
            )
        check_weight(subject, weight, sparse and is_linear)


def check_weight(subject: str, weight: Tensor, sparse: bool) -> None:
    """Checks that an N×K weight is finite and, if `sparse`, that it has the zeros of 2:4."""
    if weight.is_meta or weight.numel() == 0:
        return
    weight = weight.detach()
    if weight.itemsize == 1:
        # PyTorch has little arithmetic for FP8. Without its sign, a zero's code is 0.
        weight = weight.view(torch.uint8) & 0x7F
    elif not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{subject} holds NaN or an infinity")
    if not sparse:
        return
    groups = functional.pad(weight != 0, (0, -weight.shape[1] % 4)).unflatten(1, (-1, 4))
    crowded = (groups.sum(2, dtype=torch.uint8) > 2).view(torch.uint8)
    if crowded.any():
        row, group = divmod(int(crowded.argmax()), crowded.shape[1])
        raise ValueError(
            f"{subject} is not 2:4 sparse: row {row} has more than two non-zeros in the four "
            f"columns from {4 * group}; prune it with `calibrate`, or quantize it with `prune=True`"
        )
