# The ops take the arguments of the schemas that the package registers for them, outputs first.

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, dtype

from ._settings import Backend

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
