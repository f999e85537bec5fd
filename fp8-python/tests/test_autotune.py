import json
import threading

import pytest
import torch

from fp8_torch import _autotune, autotune, list_plans, reset_autotune, scaled_mm

KEY = "n=48 k=256 m<=16 a=E4M3 b=E4M3 out=f32"


@pytest.fixture(autouse=True)
def _reset():
    yield
    reset_autotune()


class Layer:
    """Small integers, whose product is exact under any plan."""

    def __init__(self, device, m=12):
        x, w = (torch.randint(-2, 3, (rows, 256)).float() for rows in (m, 48))
        self.expected = x @ w.T
        self.x, self.w = (t.to(torch.float8_e4m3fn).to(device) for t in (x, w))
        # With one scale for each tensor, an Ada would use cuBLASLt, which has no plans.
        self.scales = torch.ones(m, 1, device=device), torch.ones(1, 48, device=device)

    def run(self):
        return scaled_mm(self.x, self.w.T, *self.scales, out_dtype=torch.float32)

    def check(self):
        assert torch.equal(self.run().cpu(), self.expected)

    def plans(self):
        return list_plans(self.x, self.w.T, torch.float32)


def test_results_are_right_in_the_block_and_after_it(device, tmp_path):
    layer, cache = Layer(device), tmp_path / "plans.json"
    with autotune(cache=cache):
        layer.check()
    layer.check()
    assert cache.exists() == (device.type == "cuda")


def test_only_the_thread_in_the_block_tunes():
    seen = []
    other = threading.Thread(target=lambda: seen.append(_autotune.current()))
    assert _autotune.current() is None
    with autotune():
        tuning = _autotune.current()
        other.start()
        other.join()
    assert seen == [_autotune.current()]
    assert tuning not in (None, *seen)


def test_an_exception_ends_the_tuning_and_another_file_replaces_the_choices(tmp_path):
    with autotune(False, cache=tmp_path / "a.json"):
        choices = _autotune._tuners.base
    with pytest.raises(KeyError), autotune(cache=str(tmp_path / "a.json")):
        raise KeyError
    assert _autotune.current() is _autotune._tuners.frozen
    assert _autotune._tuners.base is choices
    with autotune(False, cache=tmp_path / "b.json"):
        assert _autotune._tuners.base is not choices


def test_a_path_in_the_place_of_the_mode_is_refused():
    with pytest.raises(TypeError, match="cache="), autotune("plans.json"):
        pass


@pytest.mark.gpu
def test_nothing_is_tuned_in_a_capture_or_after_the_block(tmp_path):
    layer, cache, graph = Layer("cuda"), tmp_path / "plans.json", torch.cuda.CUDAGraph()
    layer.check()
    with autotune(cache=cache), torch.cuda.graph(graph):
        y = layer.run()
    graph.replay()
    assert torch.equal(y.cpu(), layer.expected)
    layer.check()
    assert not cache.exists()


@pytest.mark.gpu
def test_the_file_decides_until_a_reset_and_damage_is_a_warning(tmp_path, capfd):
    layer, cache = Layer("cuda"), tmp_path / "plans.json"
    planned = layer.plans()
    with autotune(cache=cache):
        layer.check()
    reset_autotune()
    contents = json.loads(cache.read_text())
    assert list(contents["plans"]) == [KEY]

    cache.write_text(json.dumps(contents | {"plans": {KEY: planned[-1]}}))
    with autotune(False, cache=cache):
        layer.check()
    assert layer.plans() == planned[-1:] + planned[:-1]
    reset_autotune()
    assert layer.plans() == planned

    cache.write_text("{")
    with autotune(cache=cache):
        layer.check()
        Layer("cuda", m=40).check()
    assert capfd.readouterr().err.count("it is damaged") == 1
    assert len(json.loads(cache.read_text())["plans"]) == 2
