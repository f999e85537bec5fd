"""Stand-ins for the peers. They compute on the CPU, and assert the real ones' rules of layout."""

import ctypes
import json
import math
from types import SimpleNamespace

import torch

from operands import BF16, E4M3, decode

DTYPES = {0: torch.float32, 14: BF16, 28: E4M3}


def tensor_at(address, dtype, *shape):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)


class Cublaslt:
    """The C functions, over host pointers. The heuristic offers three algorithms: the first is
    slow, the second refuses to run, and the third takes `us[fast]`."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.us = {True: 10.5, False: 11.5}
        self.objects = [None]

    def _create(self, created, *args):
        created._obj.value = len(self.objects)
        self.objects.append({"args": [getattr(arg, "value", arg) for arg in args]})
        return 0

    def _set(self, target, attribute, value, size):
        assert size.value == ctypes.sizeof(value._obj)
        self.objects[target.value][attribute] = value._obj.value
        return 0

    cublasLtCreate = cublasLtMatmulDescCreate = _create
    cublasLtMatrixLayoutCreate = cublasLtMatmulPreferenceCreate = _create
    cublasLtMatmulDescSetAttribute = cublasLtMatmulPreferenceSetAttribute = _set

    def cublasLtMatmulAlgoGetHeuristic(self, *args):
        *_, preference, count, results, found = args
        assert (count, self.objects[preference.value][1]) == (8, 32 << 20)
        assert ctypes.sizeof(results) == 8 * 96
        found._obj.value = 3
        for rank in range(3):
            results[rank][0] = rank
        return 0

    def cublasLtMatmul(self, _handle, descriptor, alpha, *args):
        a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm, *_ = args
        if algorithm[0] == 1:
            return 15
        settings = self.objects[descriptor.value]
        self.gpu.spend(self.us[settings[25]] if algorithm[0] else 99)

        def column_major(pointer, layout):
            dtype, rows, cols, stride = self.objects[layout.value]["args"]
            assert stride == rows
            assert rows * DTYPES[dtype].itemsize % 16 == 0
            return tensor_at(pointer.value, DTYPES[dtype], cols, rows).T

        assert settings[3] == 1, "FP8 needs A transposed"
        assert DTYPES[self.objects[c_layout.value]["args"][0]] != E4M3
        result = column_major(a, a_layout).float().T @ column_major(b, b_layout).float()
        result *= alpha._obj.value
        for scale in (settings[17], settings[18]):
            result *= tensor_at(scale, torch.float32, 1)
        if beta._obj.value:
            result += beta._obj.value * column_major(c, c_layout).float()
        column_major(d, d_layout).copy_(result)
        return 0


def deep_gemm(gpu, dense_us=11, contiguous_us=15, masked_us=13.75):
    state = SimpleNamespace(pdl=False)

    def values(a, b, out, compiled_dims):
        assert (state.pdl, compiled_dims, out.dtype) == (True, "nk", BF16)
        assert all(tensor.is_contiguous() for tensor in (a[0], *b, out, a[1].mT))
        assert a[1].stride(-1) % 4 == 0
        return (
            decode(codes.flatten(0, -2), scales.flatten(0, -2)).view(codes.shape)
            for codes, scales in (a, b)
        )

    def dense(a, b, out, compiled_dims):
        x, w = values(a, b, out, compiled_dims)
        out.copy_(x @ w.T)

    def contiguous(a, b, out, experts, compiled_dims):
        x, w = values(a, b, out, compiled_dims)
        assert (experts.dtype, experts.shape) == (torch.int32, x.shape[:1])
        # A tile takes the expert of its first row.
        for start in range(0, len(x), 128):
            tile = slice(start, start + 128)
            out[tile] = x[tile] @ w[max(0, int(experts[start]))].T

    def masked(a, b, out, counts, expected_rows, compiled_dims):
        x, w = values(a, b, out, compiled_dims)
        assert counts.dtype == torch.int32
        assert expected_rows > 0
        for expert, count in enumerate(counts.tolist()):
            out[expert, :count] = x[expert, :count] @ w[expert].T

    return SimpleNamespace(
        set_pdl=lambda on: setattr(state, "pdl", on),
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        fp8_gemm_nt=gpu.taking(dense_us, dense),
        m_grouped_fp8_gemm_nt_contiguous=gpu.taking(contiguous_us, contiguous),
        fp8_m_grouped_gemm_nt_masked=gpu.taking(masked_us, masked),
    )


def humming_modules(gpu, us):
    class HummingLayer(torch.nn.Module):
        def __init__(self, n, k, weight_config, torch_dtype):
            super().__init__()
            assert weight_config == {"dtype": "float8e4m3"}
            tensors = {"weight": (k // 4, torch.int32), "weight_scale": (1, torch_dtype)}
            for name, (cols, dtype) in tensors.items():
                setattr(self, name, torch.nn.Parameter(torch.empty(n, cols, dtype=dtype), False))

        def load_from_tensors(self, tensors):
            self.load_state_dict(tensors)

        def transform(self):
            self.humming_config = "transformed"

        def forward(self, x, tuning_config):
            assert json.loads(tuning_config) == ["transformed", len(x)]
            gpu.spend(us)
            return (x.float() @ self.weight.view(E4M3).float().T * self.weight_scale.T).to(x.dtype)

    return {
        "humming.layer": SimpleNamespace(HummingLayer=HummingLayer),
        "humming.tune": SimpleNamespace(
            get_heuristics_config=lambda config, shape_m: [config, shape_m]
        ),
    }
