"""The weights of layers that are not quantized yet."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer whose weight is K×N."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def dense_weight(layer: nn.Module) -> Tensor:
    """The N×K view of a linear layer's weight."""
    weight: Tensor = layer.weight  # type: ignore[assignment]
    return weight.T if is_conv1d(layer) else weight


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
