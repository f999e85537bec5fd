"""cuBLASLt as an inference engine that tunes it would call it.

PyTorch takes the heuristic's first algorithm, and gives it 1 MiB of workspace. This times the first
eight with 32 MiB, and keeps the fastest.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

import timing
from operands import BF16, E4M3

ALGORITHMS = 8
WORKSPACE_BYTES = 32 << 20
# The winner is timed again beside the other candidates, so a short trial flatters nobody.
TRIAL_ROUNDS, TRIAL_ROUND_US = 3, 500

# From cublasLt.h and library_types.h.
DATA_TYPES = {torch.float32: 0, BF16: 14, E4M3: 28}
COMPUTE_32F, OP_T = 68, 1
DESC_TRANSA, DESC_A_SCALE_POINTER, DESC_B_SCALE_POINTER, DESC_FAST_ACCUM = 3, 17, 18, 25
PREF_MAX_WORKSPACE_BYTES = 1
HeuristicResult = c_uint64 * 12
"""`cublasLtMatmulHeuristicResult_t`, whose first field is the algorithm."""


class TunedGemm:
    """`out = (x @ weights[i]) * scale_a * scale_b`, with the layouts of `torch._scaled_mm` and one
    scale for each operand. With `add`, beta is 1, so the product is added to `out`.

    The constructor tunes, which overwrites `out`.
    """

    def __init__(
        self,
        x: torch.Tensor,
        weights: Sequence[torch.Tensor],
        scales: tuple[torch.Tensor, torch.Tensor],
        out: torch.Tensor,
        fast: bool,
        add: bool = False,
    ) -> None:
        # The descriptor holds the addresses of the scales, so they must live as long.
        self._weights, self._scales, self._out, self._add = weights, scales, out, add
        self._handle, self._workspace = _session(x.device)

        # cuBLASLt is column-major, so it computes the transpose: its A is the weight.
        self._descriptor = _create("MatmulDesc", COMPUTE_32F, DATA_TYPES[torch.float32])
        _set("MatmulDesc", self._descriptor, DESC_TRANSA, c_int(OP_T))
        _set("MatmulDesc", self._descriptor, DESC_A_SCALE_POINTER, _address(scales[1]))
        _set("MatmulDesc", self._descriptor, DESC_B_SCALE_POINTER, _address(scales[0]))
        _set("MatmulDesc", self._descriptor, DESC_FAST_ACCUM, c_int8(fast))
        (m, k), n = x.shape, out.shape[1]
        d = _layout(out.dtype, n, m)
        # C cannot be FP8. It then has another type, and is not read.
        c = _layout(BF16, n, m) if out.dtype == E4M3 else d
        self._layouts = _layout(E4M3, k, n), _layout(E4M3, k, m), c, d

        self._algorithms = self._ask_heuristic()
        trials = {
            str(rank): functools.partial(self._run, rank, x)
            for rank in range(len(self._algorithms))
            if self._launch(rank, x, 0) == 0
        }
        if not trials:
            raise RuntimeError("cuBLASLt has no algorithm that runs this GEMM")
        times = timing.measure(trials, len(weights), TRIAL_ROUNDS, TRIAL_ROUND_US)
        self._fastest = int(min(times, key=times.__getitem__))
        self.plan = f"algorithm {self._fastest + 1} of {len(self._algorithms)}"

    def __call__(self, x: torch.Tensor, index: int) -> torch.Tensor:
        return self._run(self._fastest, x, index)

    def _ask_heuristic(self) -> list[Any]:
        preference = _create("MatmulPreference")
        _set("MatmulPreference", preference, PREF_MAX_WORKSPACE_BYTES, c_size_t(WORKSPACE_BYTES))
        results, found = (HeuristicResult * ALGORITHMS)(), c_int()
        problem = self._handle, self._descriptor, *self._layouts
        _call("MatmulAlgoGetHeuristic", *problem, preference, ALGORITHMS, results, byref(found))
        return list(results)[: found.value]

    def _run(self, rank: int, x: torch.Tensor, index: int) -> torch.Tensor:
        _check("Matmul", self._launch(rank, x, index))
        return self._out

    def _launch(self, rank: int, x: torch.Tensor, index: int) -> int:
        a, b, c, d = self._layouts
        out = _address(self._out)
        status: int = _library().cublasLtMatmul(
            *(self._handle, self._descriptor),
            *(byref(c_float(1)), _address(self._weights[index]), a, _address(x), b),
            *(byref(c_float(self._add)), out if c is d else None, c, out, d),
            self._algorithms[rank],
            *(_address(self._workspace), c_size_t(WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        return status


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that PyTorch has already loaded."""
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")


@functools.cache
def _session(device: torch.device) -> tuple[c_void_p, torch.Tensor]:
    """A handle and a workspace. All GEMMs share them, since only one runs at a time."""
    return _create(""), torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _check(function: str, status: int) -> None:
    if status:
        raise RuntimeError(f"cublasLt{function} failed with status {status}")


def _call(function: str, *args: object) -> None:
    _check(function, getattr(_library(), f"cublasLt{function}")(*args))


def _create(kind: str, *args: object) -> c_void_p:
    """These objects are a few hundred bytes on the host, and are never destroyed."""
    created = c_void_p()
    _call(f"{kind}Create", byref(created), *args)
    return created


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _layout(dtype: torch.dtype, rows: int, cols: int) -> c_void_p:
    return _create("MatrixLayout", DATA_TYPES[dtype], c_uint64(rows), c_uint64(cols), c_int64(rows))


def _address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
