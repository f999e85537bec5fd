import pytest
import torch

import linear
from linear_problem import LinearProblem
from shapes import Shape

SMALL = Shape(32, 48, 64)


@pytest.fixture
def layers(fake_gpu, monkeypatch):
    """Ours take 10 µs and 100 bytes. The peer is the bf16 layer, with the figures below."""
    peers = {"tensorwise": (9, 200), "rowwise": (12, 80)}

    def costing(us, peak, layer):
        timed = fake_gpu.taking(us, layer)
        timed.peak = peak
        return timed

    def ours(problem, recipe, real=LinearProblem.ours):
        return costing(10, 100, real(problem, recipe))

    def torchao(problem, recipe):
        return costing(*peers[recipe], lambda x: x @ problem.bf16.weight.T)

    monkeypatch.setattr(linear, "HEADLINE", SMALL)
    monkeypatch.setattr(LinearProblem, "ours", ours)
    monkeypatch.setattr(LinearProblem, "torchao", torchao)
    monkeypatch.setattr(LinearProblem, "peak_bytes", lambda _, layer: getattr(layer, "peak", 1))
    monkeypatch.setattr(torch.nn.Linear, "forward", fake_gpu.taking(16, torch.nn.Linear.forward))


@pytest.mark.usefixtures("layers")
def test_goals_are_taken_against_the_right_peers(checker, rows):
    report = rows(linear.run(checker, [SMALL], ["tensorwise", "rowwise"]))
    assert [row[1::2] for row in report[-6:]] == [
        ["1.600", "met"],
        ["1.600", "met"],
        ["0.900", "MISSED"],
        ["1.200", "met"],
        ["0.500", "met"],
        ["1.250", "MISSED"],
    ]
    checker.finish()


def test_a_wrong_gradient_is_named():
    problem = LinearProblem(SMALL, torch.device("cpu"))
    problem.check(problem.bf16)
    problem.bf16.weight.register_hook(lambda gradient: gradient * 1.1)
    with pytest.raises(ValueError, match="for the weight gradient, its result is wrong"):
        problem.check(problem.bf16)
