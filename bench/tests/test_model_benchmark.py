import functools

import pytest
import torch

pytest.importorskip("transformers")

import model
import model_problem
from model_problem import Phase, convert, llama

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
PHASES = [Phase(1, 1, 16), Phase(32, 1, 16), Phase(1, 16, 16)]


@pytest.fixture
def models(monkeypatch, checker):
    sizes = model_problem.LLAMA_8B | SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2}
    monkeypatch.setattr(model_problem, "LLAMA_8B", sizes)
    return functools.cache(functools.partial(convert, llama(checker.device)))


def test_one_compiled_layer_serves_all(checker, fake_gpu, models, monkeypatch, rows):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        is_ours = "fp8" in graph.code
        return fake_gpu.taking(2 if is_ours else 3, graph.forward)

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=backend))
    monkeypatch.setitem(
        model_problem.CONVERSIONS, "torchao", lambda it: it.lm_head.__init__(128, 64)
    )
    checker.without = ["fp8_unfused"]
    report = rows(model.graphs(checker, models, PHASES))
    assert len(graphs) == 2 * len(PHASES)
    assert set(checker.faults) == {"torchao"}
    assert [
        "fp8 against bf16, decode-1 (mean of 1)",
        "1.500",
        "at least 1.45",
        "met",
    ] in report


def test_generate_is_timed(checker, models, monkeypatch, rows):
    monkeypatch.setattr(model, "PROMPT_TOKENS", 4)
    monkeypatch.setattr(model, "NEW_TOKENS", 2)
    assert all(float(cell) > 0 for cell in rows(model.eager(checker, models))[2][1:])
    assert not checker.faults


@pytest.mark.usefixtures("models")
def test_both_checkpoints_load(checker, monkeypatch, rows):
    for name in ("reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: 1 << 30)
    report = rows(model.loading(checker))
    assert not checker.faults
    assert [row[3] for row in report if "share" in row[0]] == ["MISSED", "MISSED"]
