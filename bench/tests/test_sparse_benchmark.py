import sys
from types import SimpleNamespace

import pytest
import torch

import fp8_torch
import sparse
from shapes import Shape

SMALL = [Shape(1, 32, 64), Shape(2048, 32, 64)]
PLAN_US = {"planned": 10, "best": 8}


@pytest.fixture(autouse=True)
def candidates(fake_gpu, cublaslt, monkeypatch):
    """Every candidate computes on the CPU, and takes a fixed time."""
    taking = fake_gpu.taking

    def ours(*args, plan="planned", real=fp8_torch.sparse_linear, **options):
        return taking(PLAN_US[plan], real)(*args, **options)

    def list_plans(*args, real=fp8_torch.list_sparse_plans, **options):
        return [*real(*args, **options), "best" if fp8_torch._autotune.current() else "planned"]

    def torchao_linear(x, x_scales, values, metadata, scales, bias, dtype):
        return (x.float() @ values.float().T * x_scales[:, None] * scales).to(dtype)

    def cusparselt(weight, x, out_dtype, alg_id, split_k, split_k_mode):
        assert x.shape[1] % 16 == 0
        return (weight.float() @ x.float()).to(out_dtype)

    ops = SimpleNamespace(
        to_sparse_semi_structured_cutlass_sm9x_f8=taking(40, lambda codes: (codes, codes)),
        rowwise_scaled_linear_sparse_cutlass_f8f8=taking(12, torchao_linear),
    )
    search = SimpleNamespace(mm_search=lambda *_: (0, 1, 0, 1))
    monkeypatch.setitem(sys.modules, "torchao.ops", ops)
    monkeypatch.setattr(torch._C, "_cusparselt", search, raising=False)
    monkeypatch.setattr(torch, "_cslt_compress", lambda codes: codes)
    monkeypatch.setattr(torch, "_cslt_sparse_mm", taking(9, cusparselt))
    monkeypatch.setattr(torch, "_scaled_mm", taking(15, fp8_torch.scaled_mm))
    monkeypatch.setattr(fp8_torch, "sparse_linear", ours)
    monkeypatch.setattr(fp8_torch, "sparse_compress", taking(10, fp8_torch.sparse_compress))
    monkeypatch.setattr(fp8_torch, "list_sparse_plans", list_plans)
    cublaslt.us = {True: 14, False: 16}


def test_both_modes_are_held_against_the_fastest_dense_mode(checker, rows):
    report = rows(sparse.run_gemms(checker, SMALL, sparse_peers=False, tune=False))
    assert report[-2:] == [
        [
            "sparse fast against dense tuned cuBLASLt, large (mean of 1)",
            "1.400",
            "at least 1.36",
            "met",
        ],
        [
            "sparse precise against dense tuned cuBLASLt, large (mean of 1)",
            "1.400",
            "at least 1.2",
            "met",
        ],
    ]
    checker.finish()


def test_goals_are_taken_against_the_right_sparse_peers(checker, rows):
    report = rows(sparse.run_gemms(checker, SMALL, sparse_peers=True, tune=True))
    assert [(row[1], row[3]) for row in report[-4:-1]] == [
        ("1.200", "met"),
        ("0.900", "MISSED"),
        ("0.900", "met"),
    ]
    assert ["sparse fast, autotuned", "torchao", "1.500"] in [row[:3] for row in report]
    assert not checker.faults


def test_the_compressors_are_timed_and_the_size_is_counted(checker, rows):
    size, pruning, _ = rows(sparse.run_compressors(checker, 64, 1024))[-3:]
    assert (size[1], pruning[1]) == ("0.629", "0.250")
    assert not checker.faults


def test_a_wrong_result_is_a_fault(checker, monkeypatch):
    right = fp8_torch.sparse_linear
    monkeypatch.setattr(fp8_torch, "sparse_linear", lambda *args, **kw: right(*args, **kw) * 1.05)
    sparse.run_gemms(checker, SMALL[:1], sparse_peers=True, tune=False)
    assert checker.faults == ["fp8_fast", "fp8_precise", "fp8_fast_no_pdl"]
