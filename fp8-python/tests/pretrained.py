"""Tiny models of transformers, for the tests that load and save them."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = torch.arange(1, 49).view(2, 24)


def tiny(kind="llama", auto="AutoModelForCausalLM", **settings):
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    model = getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(std=0.02)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device))[0].float().cpu()


def decibels(found, expected):
    return float(20 * torch.log10(expected.norm() / (found - expected).norm()))


def without_us(folder):
    """The model as transformers loads it by itself."""
    pytest.importorskip("compressed_tensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    model, info = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, edit):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})
