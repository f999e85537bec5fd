"""Describes tensors and streams to the native module, which takes pointers."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from . import _native

RawTensor: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...], str, int | None, int]
"""The argument's name, its shape, strides and dtype, its CUDA ordinal if any, and its address."""

RawStream: TypeAlias = tuple[int | None, int]
"""A CUDA ordinal, or None for the CPU, and a stream's handle."""

# The public way builds a Stream object, which costs the host as much as the launch does.
_stream_handle: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def raw(name: str, tensor: torch.Tensor) -> RawTensor:
    """Describes the argument `name`. Keep `tensor` alive until the native call has returned."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`{name}` must be a tensor, but it is a {type(tensor).__name__}")
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(
            f"`{name}` must be a strided tensor on the CPU or a CUDA device, "
            f"but it is {tensor.layout} on {tensor.device}"
        )
    ordinal = tensor.get_device() if tensor.is_cuda else None
    return name, tensor.shape, tensor.stride(), str(tensor.dtype), ordinal, tensor.data_ptr()


def raw_optional(name: str, tensor: torch.Tensor | None) -> RawTensor | None:
    return None if tensor is None else raw(name, tensor)


def current_stream(tensor: RawTensor) -> RawStream:
    """PyTorch's current stream on the tensor's device."""
    ordinal = tensor[4]
    return ordinal, 0 if ordinal is None else _stream_handle(ordinal)


def warm_up(device: torch.device | str | int = "cuda") -> None:
    """Opens a GPU and loads every kernel, so that no later call or capture pays for it.

    Call it, or any op, before the first capture of a CUDA graph.
    """
    _native.warm_up(current_stream(raw("device", torch.empty(0, device=device))))
