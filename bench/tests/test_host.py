import pytest
import torch

import fp8_torch
import host


@pytest.mark.usefixtures("fake_gpu")
def test_every_pair_is_timed_and_the_gemms_have_goals(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", fp8_torch.scaled_mm)
    monkeypatch.setattr(host, "CALLS", 1)
    pairs = host.pairs(torch.device("cpu"))
    report = host.run(pairs, rounds=1)
    assert all(name in report for name in pairs)
    assert report.count("at most 1.25") == 2
