"""What happens to the other results when one candidate or one shape fails."""

import importlib

import pytest
import torch

from checker import Candidate, Case
from report import Comparison, Floor, floor_goals
from shapes import Shape

SHAPES = [Shape(m, 1, 1) for m in (1, 2, 3)]
COMPARISON = Comparison("ours", "the peer", "ours", ("peer",), (Floor(1.0),))


def fail():
    raise RuntimeError("planted")


@pytest.fixture
def run(fake_gpu, checker):
    """Runs ours against the peer that `build_peer(shape, working_candidate)` gives."""

    def working(us):
        return Candidate(fake_gpu.taking(us, lambda _: torch.ones(4)), torch.ones(4))

    def run(build_peer, set_up=lambda shape: None):
        def prepare(shape, device):
            set_up(shape)
            builders = {"peer": lambda: build_peer(shape, working(6)), "ours": lambda: working(5)}
            return Case(builders, copies=2)

        times = checker.series("test", SHAPES, prepare).times
        (goal,) = floor_goals(times, [COMPARISON])
        return [sorted(us) for us in times.values()], goal.row()[-1]

    return run


def test_a_peer_that_is_not_installed_is_reported_and_is_no_fault(run, checker, capsys):
    result = run(lambda *_: importlib.import_module("absent_peer"))
    assert result == ([["ours"]] * 3, "NOT MEASURED")
    checker.finish()
    assert capsys.readouterr().out == "not run: peer: the module absent_peer is not installed\n"


def test_a_candidate_that_is_left_out_is_never_built(run, checker):
    checker.without = ["p*"]
    assert run(lambda *_: fail()) == ([["ours"]] * 3, "NOT MEASURED")
    checker.finish()


@pytest.mark.parametrize("stage", ["build", "call", "capture"])
def test_an_error_in_a_peer_loses_only_that_time(run, checker, fake_gpu, stage):
    def build(shape, peer):
        if shape.m != 2:
            return peer
        if stage == "build":
            fail()
        fails = lambda: stage == "call" or fake_gpu.capturing  # noqa: E731
        return peer._replace(call=lambda index: fail() if fails() else peer.call(index))

    assert run(build) == ([["ours", "peer"], ["ours"], ["ours", "peer"]], "NOT MEASURED")
    with pytest.raises(SystemExit, match=r"faults in peer$"):
        checker.finish()


def test_an_error_in_the_set_up_loses_only_that_shape(run, checker):
    result = run(lambda _, peer: peer, lambda shape: shape.m == 2 and fail())
    assert result == ([["ours", "peer"], [], ["ours", "peer"]], "NOT MEASURED")
    assert checker.faults == ["the set-up"]


def test_a_device_fault_keeps_the_shapes_before_it(run, checker, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", fail)
    result = run(lambda shape, peer: fail() if shape.m == 2 else peer)
    assert result == ([["ours", "peer"], [], []], "NOT MEASURED")
    assert checker.faults[-1] == "the device"
