"""The weighted sum of chosen rows."""

import torch

from . import _native
from ._ops import Op


def combine_rows(
    rows: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    add: bool = False,
) -> torch.Tensor:
    """`out[t] = Σ weights[t, j] * rows[indices[t, j]]`, which ends a mixture-of-experts layer.

    Args:
        rows: f32, f16 or bf16. Its leading axes flatten.
        indices: int32. One out of range, such as −1 for a dropped token, adds nothing.
        weights: f32, f16 or bf16, in the shape of `indices`.
        out: Where to write the result. By default it is new, in the dtype of `rows`.
        add: Start each sum from what `out` holds, such as a residual.
    """
    if add and out is None:
        raise ValueError("combine_rows: `add` needs an `out` to add to")
    return _COMBINE(out, rows, indices, weights, add)


def _new_sums(
    rows: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, add: bool
) -> torch.Tensor:
    new = rows.new_zeros if add else rows.new_empty
    return new((*indices.shape[:-1], *rows.shape[-1:]))


_COMBINE = Op(
    "combine_rows",
    "Tensor rows, Tensor indices, Tensor weights, bool add",
    _native.combine_rows,
    _new_sums,
)
