"""Calibrated models, saved and then read by us and by others."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from pretrained import TOKENS, decibels, logits, tiny, without_us

import fp8_torch
from fp8_torch import FrozenLinear

EXAMPLE = Path(__file__).parent / "examples/calibrate.py"


def frozen_layers(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, FrozenLinear)}


@pytest.mark.parametrize("scheme", ["row", "tensor", "sparse"])
def test_static_scales_load_bit_for_bit(scheme, tmp_path):
    model, inputs = tiny(), {}
    fp8_torch.calibrate(model, [TOKENS], scheme, static=True)
    fp8_torch.save_pretrained(model, tmp_path)
    for layer in frozen_layers(model).values():
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
    ours, theirs = fp8_torch.from_pretrained(tmp_path), without_us(tmp_path)
    assert torch.equal(logits(ours), logits(model))
    logits(theirs)  # compressed-tensors decodes its weights in the first call.
    assert len(inputs) == 14
    for name, layer in frozen_layers(model).items():
        for loaded in ours.get_submodule(name), theirs.get_submodule(name):
            assert loaded.input_scale.dtype == torch.float32
            assert loaded.input_scale.item() == layer.input_scale.item()
            with torch.no_grad():
                assert decibels(loaded(inputs[layer]), layer(inputs[layer])) > 45


def test_a_pruned_model_loads_onto_the_sparse_kernels(device, tmp_path):
    model = tiny().to(device)
    report = fp8_torch.calibrate(model, [TOKENS], "sparse", keep_worst=2)
    fp8_torch.save_pretrained(model, tmp_path)
    sparse, dense = (
        fp8_torch.from_pretrained(tmp_path, sparse=it).to(device) for it in (True, False)
    )
    found = {name: layer.sparse for name, layer in frozen_layers(sparse).items()}
    assert found == {layer.name: layer.scheme == "sparse" for layer in report.layers}
    assert sum(found.values()) == 12
    assert not any(layer.sparse for layer in frozen_layers(dense).values())
    assert torch.equal(logits(sparse), logits(model))
    assert decibels(logits(sparse), logits(dense)) > 30


def test_the_example_prunes_tunes_saves_and_serves(monkeypatch, capsys, tmp_path):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    letters = tokenizers.models.BPE({chr(32 + index): index for index in range(96)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters))
    for part in tiny(num_hidden_layers=1), tokenizer:
        part.save_pretrained(tmp_path / "plain")
    options = ["--scheme", "sparse", "--tokens", "512", "--steps", "4"]
    folders = ["--model", str(tmp_path / "plain"), "--output", str(tmp_path / "sparse")]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *options, *folders])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Perplexity")]
    assert float(lines[1].split()[-1]) < float(lines[0].split()[-2])
    served = frozen_layers(fp8_torch.from_pretrained(tmp_path / "sparse"))
    assert [layer.sparse for layer in served.values()] == [True] * 7
