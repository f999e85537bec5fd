import contextlib

import pytest
import torch

import dense
import fp8_torch
import shapes
import timing
import vendor_bits
from shapes import Shape

CPU = torch.device("cpu")
SMALL = [Shape(1, 32, 64), Shape(128, 32, 64)]
PLAN_US = {"planned": 10, "split_best": 8, "slow": 40}
BACKEND_US = 12
# By (rowwise, fast).
PEER_US = {(False, True): 11, (False, False): 12, (True, True): 15, (True, False): 20}


@pytest.fixture
def contenders(fake_gpu, monkeypatch):
    """Both sides compute on the CPU, and take the times above."""
    scaled_mm = fp8_torch.scaled_mm

    tuned = []

    @contextlib.contextmanager
    def autotune(real=fp8_torch.autotune):
        with real():
            yield
        tuned.append("split_best")

    def reset_autotune(real=fp8_torch.reset_autotune):
        real()
        tuned.clear()

    def ours(*args, plan=None, backend="cutlass", **options):
        kernel_us = PLAN_US[plan or [*tuned, "planned"][0]]
        fake_gpu.spend(BACKEND_US if backend == "cublaslt" else kernel_us)
        return scaled_mm(*args, **options)

    def peer(a, b, scale_a, scale_b, out_dtype, use_fast_accum):
        fake_gpu.spend(PEER_US[scale_b.numel() > 1, use_fast_accum])
        return scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype)

    def list_plans(*args, real=fp8_torch.list_plans, **options):
        return real(*args, **options) + tuned + list(PLAN_US)

    monkeypatch.setattr(fp8_torch, "scaled_mm", ours)
    monkeypatch.setattr(fp8_torch, "list_plans", list_plans)
    monkeypatch.setattr(fp8_torch, "autotune", autotune)
    monkeypatch.setattr(fp8_torch, "reset_autotune", reset_autotune)
    monkeypatch.setattr(torch, "_scaled_mm", peer)


def run_dense(referee):
    return dense.run(referee, "small", SMALL, list(dense.RACES.values()))


def test_the_timer_reports_each_call_and_shuffles_its_rounds(fake_gpu):
    calls = {name: lambda _, us=us: fake_gpu.spend(us) for name, us in PLAN_US.items()}
    assert timing.race(calls, calls=4, rounds=60, round_us=1) == pytest.approx(PLAN_US)
    rounds = zip(*[iter(fake_gpu.replayed)] * len(calls), strict=True)
    assert len(set(rounds)) == 6


def test_shapes_and_their_filter():
    assert (len(shapes.MAIN), len(shapes.HELD_OUT)) == (37, 60)
    counts = [len(shapes.select(shapes.MAIN, kind)) for kind in ("decode", "mid", "large")]
    assert counts == [16, 12, 9]
    assert shapes.select(shapes.MAIN, "16x*x14336,8192x*") == [(16, 4096, 14336), (8192,) * 3]


@pytest.mark.usefixtures("contenders")
def test_ratios_are_taken_against_the_right_peers(referee, rows):
    report = rows(run_dense(referee))
    ratios = {(row[0], row[1]): row[2] for row in report}
    assert ratios["fast", "cuBLASLt's best"] == "1.100"
    assert ratios["precise", "cuBLASLt's best"] == "1.200"
    assert ratios["fast", "torch rowwise, fast"] == "1.500"
    assert ratios["quantize + precise, overlap off", "torch rowwise, precise"] == "2.000"
    assert ratios["fast, as planned", "autotuned"] == "0.800"
    assert [row[1::2] for row in report[-2:]] == [["0.917", "MISSED"], ["1.000", "met"]]
    referee.finish()


@pytest.mark.usefixtures("contenders")
def test_a_wrong_result_gets_no_time_and_fails_the_race(referee, rows, monkeypatch, capsys):
    def one_wrong_element(*args, right=fp8_torch.scaled_mm, **options):
        result = right(*args, **options)
        result[0, 0] += 8
        return result

    monkeypatch.setattr(fp8_torch, "scaled_mm", one_wrong_element)
    assert ["fast", "cuBLASLt's best", "nan"] in [row[:3] for row in rows(run_dense(referee))]
    assert "fp8_fast at 1x32x64 planned: ValueError: its result is wrong" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="faults of fp8_fast, fp8_precise"):
        referee.finish()


@pytest.mark.usefixtures("contenders")
def test_the_chart_is_drawn_from_the_csv(referee, tmp_path):
    chart = pytest.importorskip("chart")
    run_dense(referee)
    chart.main([str(tmp_path / "dense-small.csv")])
    svg = (tmp_path / "dense-small.svg").read_text()
    assert "N = 32, K = 64" in svg
    assert "Fake GPU" in svg


@pytest.mark.usefixtures("contenders")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_check_of_bits_fails_when_they_differ(monkeypatch, capsys):
    monkeypatch.setattr(vendor_bits, "TRACED", torch.profiler.ProfilerActivity.CPU)
    vendor_bits.run(SMALL, SMALL, CPU)
    assert capsys.readouterr().out.count("holds") == 14

    same = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kw: same(*args, **kw) * 1.01)
    with pytest.raises(SystemExit, match="not shown to match"):
        vendor_bits.run(SMALL, SMALL, CPU)
