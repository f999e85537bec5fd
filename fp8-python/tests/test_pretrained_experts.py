import json

import pytest
import torch
from moe import MODELS, tiny_model
from pretrained import decibels, edit_config, edit_tensors, logits, tiny, without_us

import fp8_torch
from fp8_torch import FrozenExperts

EXPERTS = "model.layers.1.mlp.experts"
# Blocks must be whole for transformers to read them.
WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
MLA = {"q_lora_rank": 128, "kv_lora_rank": 128}

pytestmark = pytest.mark.filterwarnings("ignore:save_pretrained.*(vLLM|not multiples of 128)")


@pytest.mark.parametrize("scheme", ["row", "tensor", "block"])
@pytest.mark.parametrize("name", MODELS)
def test_experts_survive_saving_and_loading(device, name, scheme, tmp_path):
    model = tiny_model(name, **WIDE, **MLA).eval()
    model.save_pretrained(tmp_path / "plain")
    fp8_torch.quantize_(model.to(device), scheme)
    expected = logits(model)

    streamed = fp8_torch.from_pretrained(tmp_path / "plain", scheme, device_map=device)
    assert torch.equal(logits(streamed), expected)
    streamed.save_pretrained(tmp_path / "first")
    fp8_torch.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    loaded = fp8_torch.from_pretrained(tmp_path / "second", device_map=device)
    assert isinstance(loaded.get_submodule(EXPERTS), FrozenExperts)
    assert torch.equal(logits(loaded), expected)

    config = json.loads((tmp_path / "second/config.json").read_text())["quantization_config"]
    assert config["quant_method"] == ("fp8" if scheme == "block" else "compressed-tensors")
    if device.type == "cpu" and (name, scheme) != ("deepseek_v3", "block"):
        assert decibels(logits(without_us(tmp_path / "second")), expected) > 20


@pytest.fixture
def saved(tmp_path):
    model = tiny_model("qwen3_moe")
    fp8_torch.quantize_(model)
    model.save_pretrained(tmp_path)
    return tmp_path


def test_experts_that_do_not_fit_are_an_error(saved):
    edit_config(saved, moe_intermediate_size=16)
    with pytest.raises(ValueError, match=r"experts.gate_up_proj` is \(8, 64, 64\)"):
        fp8_torch.from_pretrained(saved)
    edit_config(saved, moe_intermediate_size=32)
    edit_tensors(saved, lambda it: [it.pop(key) for key in [*it] if f"{EXPERTS}.3.up" in key])
    with pytest.raises(ValueError, match=rf"`{EXPERTS}.gate_up_proj` has 8 experts.*\[8, 7\]"):
        fp8_torch.from_pretrained(saved)


def test_experts_beside_a_plain_one_are_decoded(saved):
    def decode(tensors):
        name = f"{EXPERTS}.3.up_proj.weight"
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")

    expected = logits(fp8_torch.from_pretrained(saved))
    edit_tensors(saved, decode)
    with pytest.warns(UserWarning, match=f"decoded. Left '{EXPERTS}'"):
        assert decibels(logits(fp8_torch.from_pretrained(saved)), expected) > 30


def test_llama4_has_layers_for_each_expert(tmp_path):
    from fp8_torch._transformers._quantizer import unstack_experts

    model = tiny("llama4_text", num_local_experts=2, intermediate_size_mlp=64, head_dim=32)
    fp8_torch.quantize_(model)
    with pytest.warns(UserWarning, match="would not find this model's stacks of experts"):
        model.save_pretrained(tmp_path / "stacked")
    assert decibels(logits(without_us(tmp_path / "stacked")), logits(model)) > 20

    unstack_experts(model)
    fp8_torch.quantize_(model)
    model.save_pretrained(tmp_path / "apart")
    assert torch.equal(logits(fp8_torch.from_pretrained(tmp_path / "apart")), logits(model))
    assert decibels(logits(without_us(tmp_path / "apart")), logits(model)) > 20
