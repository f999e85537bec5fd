import json

import torch

import calibration


def test_each_scheme_is_timed_and_memory_that_grows_is_a_miss(monkeypatch, rows):
    peaks = iter([100, 110, 500])
    for name, size in {"HIDDEN": 64, "INTERMEDIATE": 96, "HEAD": 16}.items():
        monkeypatch.setattr(calibration, name, size)
    monkeypatch.setattr(calibration, "TOKENS", (2, 16))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: next(peaks))
    cells = rows(calibration.run(["row", "sparse"], [1, 2], torch.device("cpu")))
    assert [row[:2] for row in cells[2:5]] == [["row", "1"], ["row", "2"], ["sparse", "1"]]
    assert cells[-1][1:] == ["1.100", "at most 1.02", "MISSED"]


def test_the_plot_has_a_line_for_each_kind_of_layer(tmp_path):
    names = [f"layers.{block}.{kind}" for block in range(2) for kind in ("q_proj", "mlp.down_proj")]
    layers = [{"name": name, "sqnr": 30, "total_sqnr": None} for name in names]
    report, plot = tmp_path / "rowwise.json", tmp_path / "plot.svg"
    report.write_text(json.dumps({"layers": layers}))
    calibration.main(["--plot", str(report), "--output", str(plot)])
    assert all(f">{text}<" in plot.read_text() for text in ("rowwise", "q_proj", "mlp.down_proj"))
