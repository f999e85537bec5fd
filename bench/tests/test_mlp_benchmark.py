"""The MLP benchmark, on the CPU."""

import fp8_torch
import mlp
from shapes import Shape


def test_both_sides_are_checked_and_compared(fake_gpu, checker, rows, monkeypatch):
    monkeypatch.setattr(mlp, "fused", fake_gpu.taking(10, mlp.fused))
    monkeypatch.setattr(fp8_torch, "scaled_mm", fake_gpu.taking(5.1, fp8_torch.scaled_mm))
    report = rows(mlp.run(checker, [Shape(4, 128, 128), Shape(1024, 128, 128)]))
    assert [row[1::2] for row in report[-2:]] == [["1.020", "MISSED"], ["1.020", "met"]]
    checker.finish()
