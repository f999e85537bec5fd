# The ops take the arguments of the schemas that the package registers for them, outputs first.

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, dtype

from ._settings import Backend
from ._sources import Granularity

VERSION: str

class Autotuner:
    def __init__(self, cache: str | None) -> None: ...
    def racing_vendors(self) -> Autotuner: ...
    def frozen(self) -> Autotuner: ...

def __getattr__(name: str) -> Any: ...
def describe_recipe(name: str) -> str: ...
def last_backend() -> Backend | None: ...
def saved_layout(
    recipe: str, keep: str, dtype: dtype
) -> tuple[int, list[tuple[bool, list[int | None], int, int]]]: ...
def warm_up(on: Tensor) -> None: ...
def sparse_packed_size(shape: Sequence[int]) -> int: ...

list_plans: Callable[..., list[str]]
list_sparse_plans: Callable[..., list[str]]

amax: Callable[..., None]
bmm: Callable[..., None]
cast: Callable[..., None]
combine_rows: Callable[..., None]
count_codes: Callable[..., None]
dequantize: Callable[..., None]
linear_backward: Callable[..., Tensor | None]
linear_forward: Callable[..., None]
linear_resume: Callable[..., None]
quantize: Callable[..., None]
quantize_both: Callable[..., None]
scaled_grouped_mm: Callable[..., None]
scaled_mm: Callable[..., None]
sparse_compress: Callable[..., None]
sparse_decompress: Callable[..., None]
sparse_linear: Callable[..., None]
sparse_prune: Callable[..., None]
weight_only_mm: Callable[..., None]

def empty(like: Tensor, shape: Sequence[int], dtype: dtype) -> Tensor: ...
def recipe_casts(name: str) -> list[list[tuple[bool, Granularity, bool]] | None]: ...
def quantize_backward(
    outputs: Sequence[Tensor],
    x: Tensor,
    first: Tensor,
    second: Tensor | None,
    granularity: str,
    power_of_two: bool,
) -> None: ...
def compute_capability(on: Tensor) -> tuple[int, int] | None: ...
def check_support(
    on: Tensor, sizes: Sequence[int], dtypes: Sequence[dtype], granularity: str, backend: str
) -> None: ...
def count_replays() -> int: ...
