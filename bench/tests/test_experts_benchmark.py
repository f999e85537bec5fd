import sys

import fake_peers
import pytest
import torch

import experts_serving
import experts_training
import fp8_torch
from experts_serving import Batch, Model
from experts_training import GroupedProblem, Stack


def test_serving_is_held_against_the_faster_layout(checker, fake_gpu, monkeypatch, rows):
    shape = Batch("qwen3", 1024)
    monkeypatch.setattr(experts_serving, "CHOICES", 1)
    monkeypatch.setattr(experts_serving, "MEMORY_BOUND", shape)
    monkeypatch.setitem(experts_serving.MODELS, "qwen3", Model(3, 6, 256, 256))
    monkeypatch.setitem(sys.modules, "deep_gemm", fake_peers.deep_gemm(fake_gpu))
    for owner, name, us in [
        (fp8_torch.FrozenExperts, "forward", 25),
        (fp8_torch, "scaled_grouped_mm", 20),
        (torch.Tensor, "copy_", 20),
    ]:
        monkeypatch.setattr(owner, name, fake_gpu.taking(us, getattr(owner, name)))
    checker.without = ["humming"]
    report = rows(experts_serving.run(checker, [shape]))
    assert [row[1::2] for row in report[-3:]] == [
        ["25.000", "met"],
        ["0.800", "MISSED"],
        ["1.100", "met"],
    ]
    checker.finish()


def test_training_is_held_against_bf16(checker, fake_gpu, monkeypatch, rows):
    def grouped_mm(x, weights, offs):
        groups = zip(x.tensor_split(offs[:-1].tolist()), weights, strict=True)
        return torch.cat([group @ weight for group, weight in groups])

    peaks = iter([100, 120, 150, 110])
    monkeypatch.setattr(torch, "_grouped_mm", fake_gpu.taking(12, grouped_mm))
    monkeypatch.setattr(fp8_torch, "grouped_linear", fake_gpu.taking(10, fp8_torch.grouped_linear))
    monkeypatch.setattr(GroupedProblem, "peak_bytes", lambda *_: next(peaks))
    report = rows(experts_training.run(checker, [Stack(3, 64, 48, 32)]))
    assert [row[1::2] for row in report[-4:]] == [
        ["1.200", "met"],
        ["1.200", "met"],
        ["1.200", "MISSED"],
        ["1.500", "MISSED"],
    ]
    checker.finish()


@pytest.mark.parametrize("shape", experts_training.SHAPES, ids=str)
def test_the_groups_are_uneven_and_hold_every_row(shape):
    counts = torch.tensor([0, *shape.ends()]).diff()
    assert counts.sum() == shape.experts * shape.m
    assert counts.max() > 2 * counts.min() > 0
