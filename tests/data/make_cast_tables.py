"""Writes casts.bin, the casts of ml_dtypes that the tests hold ours against.

Run it with `pip install ml_dtypes numpy`. For each format, in the order of FORMATS, the file has
the values of the 256 codes as f32, then four tables of codes: for every f16 and then every bf16,
saturating and then not. A table is a u32 count of runs, then each run's u16 length and u8 code.
Numbers are little-endian.
"""

import itertools
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

FORMATS = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
]


def run_lengths(codes: bytes) -> bytes:
    runs = [struct.pack("<HB", len(list(run)), code) for code, run in itertools.groupby(codes)]
    return struct.pack("<I", len(runs)) + b"".join(runs)


def tables(fp8: type) -> bytes:
    parts = [np.arange(256, dtype=np.uint8).view(fp8).astype("<f4").tobytes()]
    largest = float(ml_dtypes.finfo(fp8).max)
    for source in (np.float16, ml_dtypes.bfloat16):
        values = np.arange(65536, dtype=np.uint16).view(source).astype(np.float32)
        # ml_dtypes never saturates, so that mode clamps first.
        for inputs in (np.clip(values, -largest, largest), values):
            parts.append(run_lengths(inputs.astype(fp8).tobytes()))
    return b"".join(parts)


if __name__ == "__main__":
    with np.errstate(invalid="ignore"):
        Path(__file__).with_name("casts.bin").write_bytes(b"".join(map(tables, FORMATS)))
