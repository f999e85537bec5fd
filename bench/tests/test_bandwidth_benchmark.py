"""The bandwidth benchmark, with our GEMMs on the CPU."""

import pytest
import torch

import bandwidth
import fp8_torch
from shapes import Shape


@pytest.fixture(autouse=True)
def _times(fake_gpu, monkeypatch):
    for owner, name, us in [
        (fp8_torch, "scaled_mm", 10),
        (fp8_torch, "weight_only_mm", 16),
        (torch.Tensor, "copy_", 8),
    ]:
        monkeypatch.setattr(owner, name, fake_gpu.taking(us, getattr(owner, name)))


def test_decode_is_held_against_a_copy(checker, rows):
    goals = rows(bandwidth.run(checker, [Shape(1, 32, 64), Shape(16, 32, 64)]))[-4:]
    assert [goal[1::2] for goal in goals] == [["0.800", "met"]] * 2 + [["0.500", "MISSED"]] * 2
    checker.finish()


def test_a_prefill_is_given_as_a_rate(checker, rows):
    goal = rows(bandwidth.run(checker, [Shape(4000, 32, 64)]))[-1]
    assert goal[1::2] == ["1.024", "MISSED"]
    checker.finish()
