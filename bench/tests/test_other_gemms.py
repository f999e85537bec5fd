"""The batched, block-scaled, grouped and weight-only benchmarks. Our GEMMs run on the CPU, and the
peers are stand-ins that keep the real ones' rules."""

import sys

import fake_peers
import pytest
import torch

import batched
import blockwise
import fp8_torch
import grouped
import weight_only
from batched import Batch
from grouped import Experts
from shapes import Shape


def verdicts(goals):
    return [(measured, verdict) for _, measured, _, verdict in goals]


@pytest.fixture(autouse=True)
def compiled_peers(fake_gpu, monkeypatch):
    modules = {"deep_gemm": fake_peers.deep_gemm(fake_gpu)} | fake_peers.humming_modules(
        fake_gpu, 12
    )
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture
def backends(fake_gpu, monkeypatch):
    """Each back end's time, by whether it accumulates fast. One that is absent refuses."""
    times = {"cutlass": (10, 8), "cublaslt": (12, 6), "cudnn": (11, 11)}

    def bmm(*args, backend, use_fast_accum=False, real=fp8_torch.bmm_fp8, **options):
        if backend not in times:
            raise RuntimeError("not installed")
        fake_gpu.spend(times[backend][use_fast_accum])
        return real(*args, use_fast_accum=use_fast_accum, **options)

    monkeypatch.setattr(fp8_torch, "bmm_fp8", bmm)
    return times


@pytest.mark.usefixtures("backends")
def test_batched_is_held_against_the_faster_vendor_of_its_mode(checker, rows, tmp_path):
    report = rows(batched.run(checker, [Batch(3, 48, 80, 64), Batch(128, 1, 16, 32)]))
    assert verdicts(report[-2:]) == [("1.100", "met"), ("0.750", "MISSED")]
    assert (tmp_path / "batched.csv").read_text().splitlines()[:2] == [
        "device,batches,m,n,k,candidate,us,plan",
        "Fake GPU,3,48,80,64,fp8_precise,10.00,",
    ]
    checker.finish()


def test_the_others_go_on_when_a_peer_refuses(backends, checker, rows):
    del backends["cudnn"]
    report = [row[:3] for row in rows(batched.run(checker, [Batch(3, 48, 80, 64)]))]
    assert ["precise", "cuBLASLt", "1.200"] in report
    assert ["precise", "cuDNN", "nan"] in report
    with pytest.raises(SystemExit, match=r"faults in cudnn$"):
        checker.finish()


def test_weight_only_is_held_against_bf16_and_humming(fake_gpu, checker, rows, monkeypatch):
    def mm(x, weight):
        assert (weight.dtype, weight.stride(0)) == (torch.bfloat16, 1)
        return x @ weight

    monkeypatch.setattr(fp8_torch, "weight_only_mm", fake_gpu.taking(10, fp8_torch.weight_only_mm))
    monkeypatch.setattr(torch, "mm", fake_gpu.taking(18, mm))
    report = rows(weight_only.run(checker, [Shape(1, 32, 64), Shape(256, 32, 64)]))
    assert verdicts(report[-2:]) == [("1.800", "MISSED"), ("1.800", "met")]
    assert ["weight-only", "Humming", "1.200"] in [row[:3] for row in report]
    checker.finish()


def test_each_peer_gets_block_scales_in_its_own_order(fake_gpu, checker, rows, monkeypatch):
    def peer(a, b, scale_a, scale_b, out_dtype):
        (m, k), n = a.shape, b.shape[1]
        per_row = scale_b.shape[1] == n
        assert scale_a.stride() == (1, m)
        assert scale_b.stride() == ((n, 1) if per_row else (1, k // 128))
        fake_gpu.spend(20 if per_row else 12)
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(1 if per_row else 128, 1)
        return ((a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * scale_b)).to(
            out_dtype
        )

    monkeypatch.setattr(fp8_torch, "scaled_mm", fake_gpu.taking(10, fp8_torch.scaled_mm))
    monkeypatch.setattr(torch, "_scaled_mm", peer)
    report = rows(blockwise.run(checker, [Shape(16, 256, 512), Shape(4096, 256, 512)]))
    assert [(row[0], row[1], row[2]) for row in report[-4:]] == [
        ("128x128 weights against DeepGEMM, 1024x*,4096x* (mean of 1)", "1.100", "at least 0.98"),
        ("128x128 weights against DeepGEMM (mean of 2)", "1.100", "at least 1.03"),
        (
            "128x128 weights against cuBLASLt, 16x*,128x*,4096x* (mean of 2)",
            "1.200",
            "at least 1.1",
        ),
        ("1x128 weights against cuBLASLt, 4096x* (mean of 1)", "2.000", "at least 0.97"),
    ]
    checker.finish()


@pytest.mark.parametrize("shape", [s for s in grouped.SHAPES if s.routing == "skewed"], ids=str)
def test_skewed_routing_gives_most_rows_to_a_quarter_and_none_to_some(shape):
    counts = sorted(shape.counts(), reverse=True)
    assert sum(counts) == shape.experts * shape.m
    assert sum(counts[: shape.experts // 4]) > 0.7 * sum(counts)
    assert counts.count(0) >= shape.experts // 4


def test_grouped_holds_each_mode_against_the_same_mode(fake_gpu, checker, rows, monkeypatch):
    def ours(a, b, scale_a, scale_b, real=fp8_torch.scaled_grouped_mm, **options):
        fake_gpu.spend(12.5 if scale_b.dim() == 3 else 8 if options["use_fast_accum"] else 10)
        return real(a, b, scale_a, scale_b, **options)

    def peer(a, b, scale_a, scale_b, offs, out_dtype, use_fast_accum):
        assert (scale_a.stride(), scale_b.stride()) == ((1,), (b.shape[2], 1))
        assert (b.stride(1), offs.dtype) == (1, torch.int32)
        fake_gpu.spend(8 if use_fast_accum else 13)
        groups = (a.float() * scale_a[:, None]).tensor_split(offs[:-1].tolist())
        weights = b.float() * scale_b[:, None]
        return torch.cat([x @ w for x, w in zip(groups, weights, strict=True)]).to(out_dtype)

    monkeypatch.setattr(fp8_torch, "scaled_grouped_mm", ours)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", peer)
    report = rows(grouped.run(checker, [Experts(r, 4, 48, 256, 256) for r in grouped.ROUTINGS]))
    assert verdicts(report[-8:]) == [
        *[("1.100", "met")] * 2,  # against the faster of DeepGEMM's layouts
        *[("1.000", "MISSED")] * 2,
        *[("1.300", "met")] * 2,
        *[("0.800", "MISSED")] * 2,
    ]
    checker.finish()
