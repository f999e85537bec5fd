# The ops take the arguments of the schemas that the package registers for them, outputs first.

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, dtype

from ._settings import Backend
from ._sources import Granularity

VERSION: str

class Autotuner:
    def __init__(self, cache: str | None) -> None: ...
    def racing_vendors(self) -> Autotuner: ...
    def frozen(self) -> Autotuner: ...

class FrozenHandle:
    def __init__(self, fields: tuple[Any, ...]) -> None: ...
    def run(
        self, parameters: dict[str, Any], input: Tensor, autotuner: Autotuner | None
    ) -> Tensor | None: ...

class StoredLayer:
    layer: str
    shape: list[int]
    transposed: bool
    moves_rows: bool
    is_expert: bool

class Checkpoint:
    def __init__(self, path: str | PathLike[str]) -> None: ...
    def folder(self) -> Path | None: ...
    def contents(self) -> tuple[list[Path], list[str], dict[str, StoredLayer]]: ...
    def load_layer(
        self, name: str
    ) -> tuple[Tensor, Tensor, tuple[str | None, float | None, float | None]]: ...
    def load_projection(self, parts: list[list[str]]) -> tuple[Tensor, Tensor]: ...
    def decode(self, name: str) -> Tensor: ...

class CheckpointPlan:
    refused: dict[str, str]
    config: str
    tensors: list[list[tuple[str, list[int]]]]
    warnings: list[str]

def plan_checkpoint(
    config: str, layers: Sequence[Any], plain: dict[str, list[int]]
) -> CheckpointPlan: ...
def describe_recipe(name: str) -> str: ...
def last_backend() -> Backend | None: ...
def saved_layout(
    recipe: str, keep: str, dtype: dtype
) -> tuple[int, list[tuple[bool, list[int | None], int, int]]]: ...
def warm_up(on: Tensor) -> None: ...
def sparse_packed_size(shape: Sequence[int]) -> int: ...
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

list_plans: Callable[..., list[str]]
list_sparse_plans: Callable[..., list[str]]

amax: Callable[..., None]
bmm: Callable[..., None]
cast: Callable[..., None]
combine_rows: Callable[..., None]
combine_rows_backward: Callable[..., None]
count_codes: Callable[..., None]
dequantize: Callable[..., None]
frozen_experts: Callable[..., None]
frozen_forward: Callable[..., None]
grouped_forward: Callable[..., None]
grouped_grad_input: Callable[..., None]
grouped_grad_weight: Callable[..., None]
grouped_weight_codes: Callable[..., None]
linear_backward: Callable[..., Tensor | None]
linear_forward: Callable[..., None]
linear_resume: Callable[..., None]
quantize: Callable[..., None]
quantize_both: Callable[..., None]
quantize_scatter: Callable[..., None]
route: Callable[..., None]
scaled_grouped_mm: Callable[..., None]
scaled_mm: Callable[..., None]
sparse_compress: Callable[..., None]
sparse_decompress: Callable[..., None]
sparse_linear: Callable[..., None]
sparse_prune: Callable[..., None]
weight_only_mm: Callable[..., None]
