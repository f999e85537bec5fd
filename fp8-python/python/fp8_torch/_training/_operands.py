"""A training step's operands and products, one at a time.

A lone `Float8Linear` runs whole passes inside the library. These steps serve what has to happen
between them: a collective, an input that layers share, or codes that exist already. The recipes
still come from the library, and so the codes are the same.
"""

from typing import NamedTuple, get_args

import torch
from torch import Tensor

from .. import _native
from .._matmul import scaled_mm
from .._ops import Op
from .._quantize import Quantized, amax, quantize, quantize_both
from .._recipe import RecipeName
from .._settings import Backend
from .._sources import Granularity, Scaled, Source
from .._stored import ROW_ALIGNMENT
from ._kept import kept


class Cast(NamedTuple):
    """How one operand is quantized, with the contracted axis last."""

    dtype: torch.dtype
    granularity: Granularity
    power_of_two: bool


class Casts(NamedTuple):
    """The two casts of each of X, W and G. A transpose with none stays unquantized."""

    input: Cast
    weight: Cast
    gradient: Cast
    weight_t: Cast
    gradient_t: Cast | None = None
    input_t: Cast | None = None


def _read_casts(recipe: str) -> Casts:
    return Casts(
        *(
            Cast(torch.float8_e5m2 if is_e5m2 else torch.float8_e4m3fn, granularity, power_of_two)
            for product in _native.recipe_casts(recipe)
            for is_e5m2, granularity, power_of_two in product or ()
        )
    )


CASTS: dict[str, Casts] = {name: _read_casts(name) for name in get_args(RecipeName)}


def max_across(amaxes: Tensor, groups: str) -> Tensor:
    """The largest of each amax over some process groups, whose names are separated by spaces."""
    for group in groups.split():
        from torch.distributed import _functional_collectives as collectives

        # The back ends' MAX may drop a NaN. As integers, magnitudes keep their order, NaN last.
        bits = collectives.all_reduce(amaxes.view(torch.int32), "max", group)  # type: ignore[arg-type]
        amaxes = collectives.wait_tensor(bits).view(torch.float32)
    return amaxes


def quantize_as(
    x: Source, cast: Cast, transpose: bool = False, amax: Tensor | None = None
) -> Quantized:
    dtype, granularity, power_of_two = cast
    return quantize(
        x, dtype, granularity, power_of_two=power_of_two, transpose=transpose, amax=amax
    )


def quantize_matrix(
    x: Tensor, cast: Cast | None, transposed: Cast | None, rows: str = "", cols: str = ""
) -> tuple[Quantized | None, Quantized | None]:
    """The codes of `x` and of its transpose, each if it has a cast.

    `rows` and `cols` name the groups that each axis is sharded over. A scale that spans such an
    axis is that of the whole matrix.
    """
    if cast is not None and cast == transposed and not (rows or cols):
        return quantize_both(x, cast.dtype, cast.granularity, power_of_two=cast.power_of_two)
    results: list[Quantized | None] = []
    of_tensor = None
    for side, transpose, contracted in (cast, False, cols), (transposed, True, rows):
        amaxes = None
        if side is not None and side.granularity == "tensor" and (rows or cols):
            if of_tensor is None:
                of_tensor = max_across(amax(x), f"{rows} {cols}")
            amaxes = of_tensor
        elif side is not None and side.granularity == "row" and contracted:
            amaxes = max_across(amax(x, "column" if transpose else "row"), contracted).view(-1, 1)
        results.append(None if side is None else quantize_as(x, side, transpose, amaxes))
    return results[0], results[1]


def multiply(
    a: Quantized,
    b: Quantized,
    dtype: torch.dtype,
    emulate: bool,
    bias: Tensor | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    add: bool = False,
) -> Tensor:
    """`a @ b.T + bias`, at any sizes."""
    # At such a K a whole pass never goes to cuBLASLt, but these padded copies would, on an Ada.
    backend: Backend = "cutlass" if a[0].shape[-1] % ROW_ALIGNMENT else "auto"
    return scaled_mm(
        *(a[0], b[0].T, a[1], b[1].T, bias, None, dtype, fast_accum),
        out=out,
        add_to_output=add,
        pad_k=True,
        backend="reference" if emulate else backend,
    )


def _transpose_codes(codes: Tensor, scales: Tensor) -> Quantized:
    """For scales that serve both orientations. With a scale of one, requantizing is exact."""
    one = scales.new_ones(1, 1)
    transposed, _ = quantize(
        Scaled(codes, one, "tensor"), codes.dtype, multiplier=one, transpose=True
    )
    return transposed, scales.T.contiguous()


def _multiply_by_weight(
    out: Tensor,
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    transpose: bool,
    add: bool,
    recipe: str,
    emulate: bool,
    fast_accum: bool,
    keep: bool,
    rows: str,
    cols: str,
) -> None:
    cast = CASTS[recipe].weight_t if transpose else CASTS[recipe].weight

    def make() -> Quantized:
        if weight_scales is not None:
            return _transpose_codes(weight, weight_scales) if transpose else (weight, weight_scales)
        plain, transposed = (None, cast) if transpose else (cast, None)
        made = quantize_matrix(weight.detach(), plain, transposed, rows, cols)[transpose]
        assert made is not None
        return made

    is_made = transpose or weight_scales is None
    factor = kept(weight, (cast, transpose), make) if keep and is_made else make()
    multiply((codes, scales), factor, dtype, emulate, bias, fast_accum, out, add)


def _new_product(codes: Tensor, _scales: Tensor, weight: Tensor, *others: object) -> Tensor:
    _, _, dtype, transpose, *_ = others
    assert isinstance(dtype, torch.dtype)
    return codes.new_empty((codes.shape[0], weight.shape[1 if transpose else 0]), dtype=dtype)


# The weight is quantized inside this op, so that kept codes reach compiled code too, and so that
# the compiler cannot move the transpose into the forward pass and save it.
BY_WEIGHT = Op(
    "multiply_by_weight",
    "Tensor codes, Tensor scales, Tensor weight, Tensor? weight_scales, Tensor? bias, "
    "ScalarType dtype, bool transpose, bool add, str recipe, bool emulate, bool fast_accum, "
    "bool keep, str rows, str cols",
    _multiply_by_weight,
    _new_product,
    gradient="refuse",
    flops=lambda codes, _, weight, *others: 2 * codes.shape[0] * weight.numel(),
)
