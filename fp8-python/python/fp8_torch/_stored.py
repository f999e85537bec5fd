"""The base of modules that hold FP8 codes and their scales."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._quantize import BLOCK, dequantize

ROW_ALIGNMENT = 16
"""The tensor cores read codes whose rows start at multiples of this many bytes."""


def aligned(codes: Tensor, multiple: int = ROW_ALIGNMENT) -> Tensor:
    """`codes` if a GEMM can read them, and otherwise a copy whose rows are padded with zeros."""
    *leading, cols = codes.shape
    pitch = -(-cols // multiple) * multiple
    wanted = torch.empty((*leading, pitch), device="meta").stride()
    if codes.stride() == wanted and codes.data_ptr() % ROW_ALIGNMENT == 0:
        return codes
    padded = codes.new_zeros((*leading, pitch))[..., :cols]
    return padded.copy_(codes)


def scale_for_each_row(codes: Tensor, scales: Tensor) -> Tensor:
    """Repeats the scales of a matrix or a stack for the rows that share them."""
    rows, scales = codes.shape[-2], torch.atleast_2d(scales)
    if scales.shape[-2] == rows:
        return scales
    height = rows if scales.shape[-2] == 1 else BLOCK
    return scales.repeat_interleave(height, -2)[..., :rows, :].contiguous()


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a matrix or a stack, whose granularity the shape of its scales states."""
    scales = scale_for_each_row(codes, scales)
    return dequantize(codes, scales, "row" if scales.shape[-1] == 1 else "1x128", dtype)


class StoredModule(nn.Module):
    """A module whose codes and scales keep their dtypes and their layout, wherever it is moved."""

    _stored: ClassVar[tuple[str, ...]] = ()
    """The parameters or buffers that hold codes or scales. Each may be `None`."""

    def _repack(self) -> None:
        """Brings tensors that were loaded, moved or copied into the form that the kernels read."""
        for _, tensor in self._stored_tensors():
            if tensor.element_size() > 1:
                tensor.data = tensor.data.float().contiguous()
            elif tensor.dim() > 1:
                tensor.data = aligned(tensor.data)

    def _stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._stored:
            if (tensor := getattr(self, name, None)) is not None:
                yield name, tensor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        stored = [tensor for _, tensor in self._stored_tensors()]

        def keep_dtype(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in stored):
                return fn(tensor)
            # PyTorch casts every floating-point tensor, FP8 included, but only moves integers.
            bits = tensor.view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
            moved = fn(bits)
            # `Module.type` casts even those.
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        super()._apply(keep_dtype, recurse)  # type: ignore[no-untyped-call]
        self._repack()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # safetensors refuses padded rows.
            for name, _ in self._stored_tensors():
                destination[prefix + name] = destination[prefix + name].contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors: list[str] = args[-1]
        for name, own in self._stored_tensors():
            given = state_dict.get(prefix + name)
            # PyTorch would round such values to FP8, with no regard to the scales.
            if isinstance(given, Tensor) and own.itemsize == 1 and given.dtype != own.dtype:
                errors.append(
                    f"`{prefix}{name}` must hold codes of {own.dtype}, but it is {given.dtype}; "
                    "load a plain checkpoint before `quantize_`"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._repack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._repack()
