from collections.abc import Sequence
from typing import TypeAlias

from ._quantize import RawOutput
from ._raw import RawStream, RawTensor
from ._sources import RawSource
from ._sparse import RawWeight

# str(out_dtype), use_fast_accum, plan, overlap, batch_invariant, sm_limit, autotuner
GemmSettings: TypeAlias = tuple[str, bool, str | None, bool, bool, int | None, Autotuner | None]

class Autotuner:
    def __init__(self, cache: str | None) -> None: ...
    def frozen(self) -> Autotuner: ...

def warm_up(stream: RawStream) -> None: ...
def scaled_mm(
    stream: RawStream,
    input: RawTensor,
    mat2: RawTensor,
    scale_a: RawTensor,
    scale_b: RawTensor,
    bias: RawTensor | None,
    scale_result: RawTensor | None,
    out: RawTensor,
    settings: GemmSettings,
) -> None: ...
def list_plans(
    stream: RawStream, input: RawTensor, mat2: RawTensor, settings: GemmSettings
) -> list[str]: ...
def scales_shape(
    stream: RawStream, op: str, granularity: str, shape: Sequence[int]
) -> list[int]: ...
def cast(stream: RawStream, x: RawTensor, out: RawTensor, saturate: bool) -> None: ...
def amax(
    stream: RawStream, x: RawTensor, granularity: str, out: RawTensor, workspace: RawTensor | None
) -> int: ...
def quantize(
    stream: RawStream,
    source: RawSource,
    outputs: Sequence[RawOutput | None],
    extras: tuple[RawTensor | None, RawTensor | None],
    workspace: RawTensor | None,
) -> int: ...
def dequantize(
    stream: RawStream, codes: RawTensor, scales: RawTensor, granularity: str, out: RawTensor
) -> None: ...
def sparse_prune(
    stream: RawStream, x: RawTensor, scores: RawTensor | None, out: RawTensor
) -> None: ...
def sparse_packed_size(stream: RawStream, codes: RawTensor, scales: RawTensor) -> int: ...
def sparse_compress(
    stream: RawStream, codes: RawTensor, packed: RawTensor, prune: bool
) -> None: ...
def sparse_decompress(stream: RawStream, weight: RawWeight, out: RawTensor) -> None: ...
def sparse_linear(
    stream: RawStream,
    input: tuple[RawTensor, RawTensor],
    weight: RawWeight,
    bias: RawTensor | None,
    out: RawTensor,
    settings: GemmSettings,
) -> None: ...
def list_sparse_plans(
    stream: RawStream, input: RawTensor, weight: RawWeight, settings: GemmSettings
) -> list[str]: ...
