import copy
import json

import pytest
import torch
from pretrained import decibels, edit_config, edit_tensors, logits, tiny, transformers, without_us

import fp8_torch
from fp8_torch import FrozenLinear

DOWN = "model.layers.1.mlp.down_proj"


def frozen(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, FrozenLinear)}


@pytest.fixture
def saved(tmp_path):
    model = tiny()
    fp8_torch.quantize_(model)
    model.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("scheme", ["row", "tensor", "block", "weight-only", "sparse"])
def test_a_model_survives_saving_and_loading(device, scheme, tmp_path):
    model, prune = tiny("qwen2", tie_word_embeddings=True), scheme == "sparse"
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "plain")
    fp8_torch.quantize_(model.to(device), scheme, prune=prune)
    expected = logits(model)

    streamed = fp8_torch.from_pretrained(tmp_path / "plain", scheme, prune=prune, device_map=device)
    assert torch.equal(logits(streamed), expected)
    for number, source in enumerate([model, streamed]):
        folder = tmp_path / str(number)
        source.save_pretrained(folder, max_shard_size="200KB")
        loaded = fp8_torch.from_pretrained(folder, device_map=device)
        assert repr(loaded) == repr(model)
        assert torch.equal(logits(loaded), expected)
    assert len(frozen(loaded)) == 14
    assert (loaded.generation_config.max_new_tokens, loaded.name_or_path) == (7, str(folder))
    loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(fp8_torch.from_pretrained(tmp_path / "again").to(device)), expected)
    if device.type == "cpu":
        assert decibels(logits(without_us(tmp_path / "again")), expected) > 30


@pytest.mark.parametrize("scheme", ["row", "block", "sparse"])
def test_a_fused_model_is_saved_under_the_standard_names(device, scheme, tmp_path):
    model = tiny("qwen2").to(device)
    fp8_torch.quantize_(model, scheme, prune=scheme == "sparse")
    model.save_pretrained(tmp_path)
    loaded = fp8_torch.from_pretrained(tmp_path, device_map=device)
    assert repr(loaded) == repr(model)
    assert torch.equal(logits(loaded), logits(model))
    if device.type == "cpu":
        assert decibels(logits(without_us(tmp_path)), logits(model)) > 30


@pytest.mark.parametrize("scheme", ["row", "block", "sparse"])
@pytest.mark.filterwarnings("ignore:save_pretrained")
def test_any_width_loads(device, scheme, tmp_path):
    model = tiny(intermediate_size=132).to(device)
    fp8_torch.quantize_(model, scheme, prune=scheme == "sparse")
    model.save_pretrained(tmp_path)
    assert torch.equal(
        logits(fp8_torch.from_pretrained(tmp_path, device_map=device)), logits(model)
    )


def test_each_layer_keeps_its_own_scheme(tmp_path):
    model = tiny()
    fp8_torch.quantize_(model, "sparse", lambda _, name: ".0.mlp" in name, prune=True)
    fp8_torch.quantize_(model, "row", lambda _, name: "self_attn" in name or name == DOWN)
    for layer in (model.get_submodule(DOWN), model.model.layers[0].mlp.up_proj):
        layer.activations = "tensor"
        layer.input_scale = torch.nn.Parameter(torch.tensor([0.0123]), requires_grad=False)
    model.save_pretrained(tmp_path)

    loaded, theirs = fp8_torch.from_pretrained(tmp_path), without_us(tmp_path)
    assert repr(loaded) == repr(model)
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(theirs.get_submodule(DOWN).input_scale, torch.tensor([0.0123]))
    assert decibels(logits(theirs), logits(model)) > 30
    dense = fp8_torch.from_pretrained(tmp_path, sparse=False)
    assert not any(layer.sparse for layer in frozen(dense).values())
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.k_proj' is not 2:4 sparse"):
        fp8_torch.from_pretrained(tmp_path, "sparse")


@pytest.mark.parametrize("scheme", ["row", "tensor", "block"])
def test_gpt2_keeps_the_order_of_its_weights(scheme, tmp_path):
    model = tiny("gpt2")
    fp8_torch.quantize_(model, scheme)
    with pytest.warns(UserWarning, match="no FP8 form of Conv1D"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(fp8_torch.from_pretrained(tmp_path)), logits(model))
    assert decibels(logits(without_us(tmp_path)), logits(model)) > 25


def test_layers_that_the_loader_splits_keep_their_codes(tmp_path):
    model = tiny("nomic_bert", "AutoModel")
    fp8_torch.quantize_(model, filter=lambda _, name: "layers" in name)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda it: it["encoder.layers.0.attn.Wqkv.weight_scale"])
    assert torch.equal(logits(fp8_torch.from_pretrained(tmp_path)), logits(model))
    assert decibels(logits(without_us(tmp_path)), logits(model)) > 30


@pytest.mark.parametrize(
    ("config", "scale", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv", "block"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "weight_scale", "block"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", "row"),
    ],
)
def test_other_layouts_open(config, scale, expected, tmp_path):
    model = tiny()
    fp8_torch.quantize_(model, expected)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=config)

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight_scale", scale)] = tensors.pop(name)
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)

    edit_tensors(tmp_path, rename)
    loaded = fp8_torch.from_pretrained(tmp_path)
    layer = loaded.get_submodule(DOWN)
    assert torch.equal(layer.dequantize(), model.get_submodule(DOWN).dequantize())
    assert (layer.activations is None) == (config["quant_method"] == "modelopt")
    assert layer.input_cap == config.get("activation_scale_ub")
    assert decibels(logits(loaded), logits(model)) > 25


def test_a_weight_with_no_frozen_module_is_decoded(saved):
    def quantize_embedding(tensors):
        name = "model.embed_tokens.weight"
        tensors[name], tensors[f"{name}_scale"] = fp8_torch.quantize(
            tensors[name], granularity="row"
        )

    expected = fp8_torch.from_pretrained(saved)
    edit_tensors(saved, quantize_embedding)
    with pytest.warns(UserWarning, match="decoded. Left 'model.embed_tokens':"):
        loaded = fp8_torch.from_pretrained(saved, filter=lambda _, name: name != DOWN)
    assert torch.equal(loaded.get_submodule(DOWN).weight, frozen(expected)[DOWN].dequantize())
    assert decibels(logits(loaded), logits(expected)) > 20


def test_a_layer_that_transformers_would_misread_is_saved_plain(tmp_path):
    model = tiny()
    fp8_torch.quantize_(model, filter=lambda *_: True)
    with pytest.warns(UserWarning, match="`lm_head` is an embedding, a norm, a router or a head"):
        model.save_pretrained(tmp_path)
    assert torch.equal(without_us(tmp_path).lm_head.weight, model.lm_head.dequantize())


def test_another_class_and_dtype_take_the_same_files(saved):
    model = fp8_torch.from_pretrained(
        saved,
        model_class=transformers.AutoModelForSequenceClassification,
        num_labels=5,
        pad_token_id=0,
        dtype=torch.bfloat16,
        attn_implementation="eager",
    )
    assert (logits(model).shape, model.config._attn_implementation) == ((2, 5), "eager")
    body = fp8_torch.from_pretrained(saved, model_class=transformers.AutoModel).half()
    assert len(frozen(body)) == len(frozen(model)) == 14
    assert logits(body).isfinite().all()


def test_a_copy_of_a_loaded_model_saves_itself(saved, tmp_path):
    model = fp8_torch.from_pretrained(saved)
    torch.save(model, tmp_path / "model.pt")
    unpickled = torch.load(tmp_path / "model.pt", weights_only=False)
    for number, other in enumerate([copy.deepcopy(model), unpickled]):
        other.save_pretrained(tmp_path / str(number))
        loaded = fp8_torch.from_pretrained(tmp_path / str(number))
        assert torch.equal(logits(loaded), logits(model))


def test_a_part_that_was_converted_alone_is_saved(tmp_path):
    model = tiny()
    fp8_torch.quantize_(model.model.layers[0])
    fp8_torch.save_pretrained(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert torch.equal(logits(fp8_torch.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"intermediate_size": 64}, r"`model.layers.0.mlp.down_proj.weight` is \(128, 256\)"),
        ({"vocab_size": 64}, r"weight` is \(96, 128\) in the checkpoint, but \(64, 128\)"),
        ({"num_hidden_layers": 1}, "the checkpoint has `model.layers.1."),
        ({"num_hidden_layers": 3}, "the model has `model.layers.2."),
        ({"attention_bias": True}, "the model has `model.layers.0.self_attn.k_proj.bias`"),
        ({"architectures": None}, "pass a `model_class`"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_an_error(is_fp8, settings, message, saved):
    if not is_fp8:
        tiny().save_pretrained(saved)
    edit_config(saved, **settings)
    with pytest.raises(ValueError, match=message):
        fp8_torch.from_pretrained(saved)


def test_bad_input_names_its_cause(saved):
    with pytest.raises(ValueError, match="`scheme` must be one of"):
        fp8_torch.from_pretrained(saved, "int4")
    with pytest.raises(ValueError, match="`tp_plan` is not supported"):
        fp8_torch.from_pretrained(saved, tp_plan="auto")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        fp8_torch.from_pretrained(saved / "missing")
    with pytest.warns(UserWarning, match="already in FP8"):
        fp8_torch.from_pretrained(saved, "block")
    edit_tensors(saved, lambda it: it[f"{DOWN}.weight_scale"].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"`{DOWN}.weight_scale` holds NaN"):
        fp8_torch.from_pretrained(saved)
    edit_tensors(saved, lambda it: it.pop(f"{DOWN}.weight_scale"))
    with pytest.raises(ValueError, match=f"`{DOWN}` has no `weight_scale`"):
        fp8_torch.from_pretrained(saved)
    tiny(tie_word_embeddings=True).save_pretrained(saved)
    with pytest.raises(ValueError, match=r"the model has `lm_head\.weight`"):
        fp8_torch.from_pretrained(saved, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj' is not 2:4 sparse"):
        fp8_torch.from_pretrained(saved, "sparse")
