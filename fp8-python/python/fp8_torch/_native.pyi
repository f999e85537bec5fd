from typing import TypeAlias

from ._raw import RawStream, RawTensor

# str(out_dtype), use_fast_accum, plan, overlap, batch_invariant, sm_limit
GemmSettings: TypeAlias = tuple[str, bool, str | None, bool, bool, int | None]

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
