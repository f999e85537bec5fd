import contextlib

import pytest
import torch

import dense
import fp8_torch
import peers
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
def candidates(fake_gpu, cublaslt, monkeypatch):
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


@pytest.fixture
def run_dense(candidates, checker, rows, capsys):
    """Runs every suite. Returns the rows of the tables, and what went to stderr."""

    def run():
        dense.run(checker, {"small": SMALL}, list(dense.SUITES.values()))
        output = capsys.readouterr()
        return rows(output.out), output.err

    return run


def test_the_timer_reports_each_call_and_shuffles_its_rounds(fake_gpu):
    calls = {name: lambda _, us=us: fake_gpu.spend(us) for name, us in PLAN_US.items()}
    assert timing.measure(calls, calls=4, rounds=60, round_us=1) == pytest.approx(PLAN_US)
    rounds = zip(*[iter(fake_gpu.replayed)] * len(calls), strict=True)
    assert len(set(rounds)) == 6


def test_shapes_and_their_filter():
    assert (len(shapes.MAIN), len(shapes.HELD_OUT)) == (37, 60)
    counts = [len(shapes.select(shapes.MAIN, kind)) for kind in ("decode", "mid", "large")]
    assert counts == [16, 12, 9]
    assert shapes.select(shapes.MAIN, "16x*x14336,8192x*") == [(16, 4096, 14336), (8192,) * 3]


@pytest.mark.parametrize("seed", range(5))
def test_random_layers_are_new_and_balanced_and_include_narrow_shards(seed):
    drawn = shapes.random_layers(seed)
    assert drawn == shapes.random_layers(seed) != shapes.random_layers(seed + 1)
    assert [len(shapes.select(drawn, kind)) for kind in ("decode", "mid", "large")] == [20] * 3
    layers = {shape[1:] for shape in drawn}
    assert len(layers - {shape[1:] for shape in shapes.MAIN}) == 60
    assert all(n % 16 == k % 16 == 0 for n, k in layers)
    assert sum(min(layer) <= 1280 for layer in layers) >= 10


def test_ratios_are_taken_against_the_right_peers(run_dense, checker, tmp_path):
    report, _ = run_dense()
    ratios = {(row[0], row[1]): row[2] for row in report}
    assert ratios["fast", "tuned cuBLASLt"] == "1.050"
    assert ratios["precise", "tuned cuBLASLt"] == "1.150"
    assert ratios["fast", "torch's best mode"] == "1.100"
    assert ratios["precise", "torch's best mode"] == "1.200"
    assert ratios["fast", "torch rowwise, fast"] == "1.500"
    assert ratios["PyTorch's cast + precise", "tuned cuBLASLt"] == "1.150"
    assert ratios["quantize + precise, PDL off", "torch rowwise, precise"] == "2.000"
    assert ratios["fast, as planned", "autotuned"] == "0.800"
    assert [row[1:] for row in report[-8:]] == [
        ["1.050", "at least 1.11", "MISSED"],
        ["1.050", "at least 1.03", "met"],
        ["1.050", "at least 0.9", "met"],
        ["1.150", "at least 1.11", "met"],
        ["1.150", "at least 1.03", "met"],
        ["1.150", "at least 0.9", "met"],
        ["0.917", "at least 0.97", "MISSED"],
        ["1.000", "at least 0.97", "met"],
    ]
    assert "cublaslt_fast,10.50,algorithm 3 of 3" in (tmp_path / "dense-small.csv").read_text()
    checker.finish()


def test_tuned_cublaslt_is_never_slower_than_torch(run_dense, cublaslt):
    cublaslt.us = {True: 30, False: 30}
    assert ["fast", "tuned cuBLASLt", "1.100"] in [row[:3] for row in run_dense()[0]]


def test_a_wrong_result_gets_no_time_and_fails_the_run(run_dense, checker, monkeypatch):
    def one_wrong_element(*args, right=fp8_torch.scaled_mm, **options):
        result = right(*args, **options)
        result[0, 0] += 8
        return result

    monkeypatch.setattr(fp8_torch, "scaled_mm", one_wrong_element)
    report, errors = run_dense()
    assert ["fast", "tuned cuBLASLt", "nan"] in [row[:3] for row in report]
    assert "fp8_fast at 1x32x64 planned: ValueError: its result is wrong" in errors
    with pytest.raises(SystemExit, match="faults in fp8_fast, fp8_precise"):
        checker.finish()


def test_the_chart_is_drawn_from_the_csv(run_dense, tmp_path):
    chart = pytest.importorskip("chart")
    run_dense()
    chart.main([str(tmp_path / "dense-small.csv")])
    svg = (tmp_path / "dense-small.svg").read_text()
    assert "N = 32, K = 64" in svg
    assert "Fake GPU" in svg
    assert "tuned cuBLASLt" in svg


def test_the_chart_reads_a_csv_of_the_first_release(tmp_path):
    chart = pytest.importorskip("chart")
    names = ["fp8_fast", *peers.torch_modes("fast")]
    lines = ["device,m,n,k,contender,us,plan", *(f"Old GPU,1,32,64,{name},9.00," for name in names)]
    (tmp_path / "old.csv").write_text("\n".join(lines))
    chart.main([str(tmp_path / "old.csv")])
    assert "best mode" in (tmp_path / "old.svg").read_text()


@pytest.mark.usefixtures("candidates")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_check_of_bits_fails_when_they_differ(monkeypatch, capsys):
    monkeypatch.setattr(vendor_bits, "TRACED", torch.profiler.ProfilerActivity.CPU)
    vendor_bits.run(SMALL, SMALL, CPU)
    assert capsys.readouterr().out.count("holds") == 14

    same = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kw: same(*args, **kw) * 1.01)
    with pytest.raises(SystemExit, match="not shown to match"):
        vendor_bits.run(SMALL, SMALL, CPU)
