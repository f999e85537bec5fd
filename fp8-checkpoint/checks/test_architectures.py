"""A sample of architectures.py with a model of each kind. FP8_COMMAND names the command."""

import os

import architectures
import facts
import pytest
import tiny
import torch
import transformers

COMMAND = os.environ.get("FP8_COMMAND", "")
FP8 = ("--layout", "fp8")
pytestmark = pytest.mark.skipif(not COMMAND, reason="FP8_COMMAND is not set")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    transformers.logging.disable_progress_bar()
    return lambda model_type: architectures.original(model_type, folder / model_type)


# The least share of FP8 in compressed-tensors, and in the fp8 layout.
@pytest.mark.parametrize(
    ("model_type", "shares"),
    [
        pytest.param("llama", (1, 1), id="plain"),
        pytest.param("bert", (1, 1), id="tied head"),
        pytest.param("whisper", (1, 1), id="audio"),
        pytest.param("phimoe", (0.99, 0.99), id="renamed router, experts apart"),
        pytest.param("vit", (0.9, 0.9), id="renamed layers"),
        pytest.param("t5", (0.8, 0.8), id="layer kept in f32"),
        pytest.param("siglip_vision_model", (0.9, 0.9), id="MultiheadAttention"),
        pytest.param("jamba", (0.99, 0.5), id="weight read directly"),
        pytest.param("nomic_bert", (1, 0.5), id="qkv split on loading"),
        pytest.param("rwkv", (0.99, 0.3), id="weight rescaled in place"),
        pytest.param("llama4_text", (0.99, 0.3), id="stack taken apart"),
        pytest.param("gpt_oss", (0.1, 0.1), id="stack with no FP8 form"),
    ],
)
def test_both_layouts_load(original, tmp_path, model_type, shares):
    source = original(model_type)
    assert source.logits is not None
    for options, least in zip([(), FP8], shares, strict=True):
        assert architectures.check(COMMAND, source, tmp_path / "out", *options) >= least


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma3", ("--ignore", "vision_tower")),
        ("llava", ("--ignore", "language_model", *FP8)),
        ("vit", ("--ignore", "layer.1", *FP8)),
        ("llama4_text", ("--ignore", "experts")),
        ("llama4_text", ("--scheme", "block")),
        ("mixtral", ("--ignore", "layers.0.*.experts.1", *FP8)),
        ("mixtral", ("--scheme", "block")),
        ("mixtral", ("--scheme", "tensor", "--activations", "tensor")),
        ("mixtral", ("--scheme", "tensor", *FP8)),
        ("nomic_bert", ("--scheme", "tensor")),
        ("llama", ("--activations", "none")),
        # Its projector's weight is renamed without its scale.
        ("unlimited_ocr", ("--scheme", "row")),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_options_load(original, tmp_path, model_type, options):
    assert architectures.check(COMMAND, original(model_type), tmp_path / "out", *options) > 0


@pytest.mark.parametrize("model_type", ["gpt2", "fuyu"], ids=["Conv1D", "projection of patches"])
def test_layers_that_only_compressed_tensors_takes(original, tmp_path, model_type):
    assert architectures.check(COMMAND, original(model_type), tmp_path / "out") == 1


def test_partial_blocks_are_a_warning(original, tmp_path):
    source = original("nemotron_h")
    assert "Infinity" in (source.folder / "config.json").read_text()
    assert architectures.check(COMMAND, source, tmp_path / "out") > 0.99
    with pytest.raises(architectures.Warned):
        architectures.check(COMMAND, source, tmp_path / "out", *FP8)


def test_static_scales_load(original, tmp_path):
    (tmp_path / "scales.json").write_text('{"*": 0.0125}')
    options = ("--input-scales", str(tmp_path / "scales.json"))
    architectures.check(COMMAND, original("llama"), tmp_path / "out", *options)
    model, _ = architectures.load(transformers.LlamaForCausalLM, tmp_path / "out")
    assert model.model.layers[1].mlp.up_proj.input_scale == torch.tensor([0.0125])


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_vl_moe"])
def test_stacked_experts_load_as_on_a_gpu(original, tmp_path, model_type):
    source, out = original(model_type), tmp_path / "out"
    warnings = architectures.quantize(COMMAND, source.folder, out, *FP8, "--stacked-experts")
    assert "only onto a GPU" in warnings
    with architectures.as_on_a_gpu():
        architectures.compare(source, out)
    assert architectures.share(source, out) > 0.9


@pytest.mark.parametrize("options", [(), FP8])
def test_stacks_are_taken_apart_for_a_loader_that_joins_them(original, tmp_path, options):
    source = original("qwen3_5_moe_text")
    source.folder = tmp_path / "stacked"
    source.model.save_pretrained(source.folder, save_original_format=False)
    assert architectures.check(COMMAND, source, tmp_path / "out", *options) > 0.99


@pytest.mark.parametrize("options", [(), FP8])
def test_a_nested_model_of_another_type_keeps_its_facts(tmp_path, options):
    parts = tiny.config("deit"), tiny.config("gpt2")
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(tmp_path / "nested")
    source = architectures.original("vision-encoder-decoder", tmp_path / "nested")
    assert architectures.check(COMMAND, source, tmp_path / "out", "--ignore", "query", *options) > 0


@pytest.mark.parametrize("options", [(), FP8])
def test_a_new_head_is_not_taken_for_fp8(original, tmp_path, options):
    architectures.quantize(COMMAND, original("roberta").folder, tmp_path / "out", *options)
    with architectures.as_on_a_gpu():
        _, report = architectures.load(
            transformers.RobertaForSequenceClassification, tmp_path / "out"
        )
    assert report["missing_keys"]
    assert not [name for name in report["missing_keys"] if "scale" in name]


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("gpt2", FP8, "Conv1D"),
        ("falcon", FP8, "only in compressed-tensors"),
        ("dinov2", (), "an FP8 linear layer `mlp.gate_proj.weight`"),
        ("ergo", FP8, "for an FP8 scale and loses it"),
    ],
)
def test_a_refusal_says_why(original, tmp_path, model_type, options, cause):
    with pytest.raises(architectures.Refused, match=cause):
        architectures.quantize(COMMAND, original(model_type).folder, tmp_path / "out", *options)


def test_the_facts_are_those_of_this_transformers():
    assert f'"transformers":"{transformers.__version__}"' in facts.DATA.read_text()
