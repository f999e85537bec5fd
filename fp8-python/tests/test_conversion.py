"""What a conversion for training reaches, what it says of the rest, and our peers' spellings."""

import copy
import dataclasses

import pytest
import torch
from exact import BF16, F32, codes
from torch import nn

import fp8_torch
from fp8_torch import Float8Linear, Float8LinearConfig, Recipe, convert_to_float8_training, quantize


@pytest.mark.parametrize("is_stack", [False, True])
def test_a_converted_encoder_evaluates_in_fp8(device, is_stack):
    model = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, device=device)
    x, inputs = torch.randn(2, 5, 32, device=device), {}
    if is_stack:
        model = nn.TransformerEncoder(model, 2)
        inputs["src_key_padding_mask"] = (torch.arange(5, device=device) >= 3).expand(2, 5)
    plain = copy.deepcopy(model).eval()
    with pytest.warns(UserWarning, match="`nn.MultiheadAttention` reads its weights"):
        convert_to_float8_training(model).eval()
    in_fp8, unconverted = model(x, **inputs), plain(x, **inputs)
    with torch.no_grad():
        got = model(x, **inputs)
    assert (got - in_fp8)[:, :3].norm() < (got - unconverted)[:, :3].norm()


def tiny(family, **sizes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, **sizes}
    config = transformers.AutoConfig.for_model(family, vocab_size=64, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("gpt2", r"c_fc' and 5 more: `Conv1D` stores its weight transposed"),
        ("falcon", r"dense_h_to_4h' and 5 more: `FalconLinear` is a subclass"),
    ],
)
def test_layers_that_are_left_are_named_with_the_reason(family, message, recwarn):
    model = tiny(family)
    with pytest.warns(UserWarning, match=message):
        convert_to_float8_training(model, filter=lambda layer, _: layer.in_features >= 32)
    recwarn.clear()
    convert_to_float8_training(model, filter=lambda _, name: name == "lm_head")
    assert not recwarn


def test_lora_adapters_are_left_and_their_base_is_converted():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=8, target_modules=["q_proj"])
    model = peft.get_peft_model(tiny("llama", intermediate_size=48), lora)
    with pytest.warns(UserWarning, match="and 1 more: a LoRA adapter is too narrow"):
        convert_to_float8_training(model, fuse=True)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert (type(layer.base_layer), type(layer.lora_B.default)) == (Float8Linear, nn.Linear)
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    assert layer.lora_B.default.weight.grad.any()


def test_torchao_s_spellings():
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name == "0")
    assert [type(layer) for layer in model] == [Float8Linear, nn.Linear]
    assert model[0].recipe == Recipe("rowwise", fast_accum=True, emulate=True)
    assert Float8Linear(5, 7, config=config).recipe == model[0].recipe
    layer = Float8Linear.from_float(model[1], Float8LinearConfig(pad_inner_dim=True))
    assert layer.weight is model[1].weight
    assert layer(model[0](torch.ones(5))).shape == (3,)
    for keywords, message in [
        ({"recipe": "rowwise", "config": config}, "`config` is another spelling of `recipe`"),
        ({"recipe": "rowwise", "fp8_all_gather": True}, "those of 'rowwise' do not"),
        ({"fuse": True}, "the Sequential has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert_to_float8_training(model, **keywords)
    assert type(model[1]) is nn.Linear
    with pytest.raises(ValueError, match=r"`recipe_name` must be one of .* 'rows'"):
        Float8LinearConfig.from_recipe_name("rows")


@pytest.mark.hopper
def test_pytorch_s_and_flashinfer_s_spellings(device):
    a, b, one = (
        codes(4, 32, device=device),
        codes(16, 32, device=device).T,
        torch.ones(1).to(device),
    )
    expected = fp8_torch.scaled_mm(a, b, one, one, out_dtype=BF16)
    assert torch.equal(fp8_torch.scaled_mm(a, b, one, one, None, one / 2, BF16), expected)
    batch = fp8_torch.bmm_fp8(a[None], b[None], one, one, BF16, backend="cublas")
    assert torch.equal(batch[0], expected)


def assert_product(got, a, b):
    expected = a.double() @ b.double().T
    assert (got - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(("m", "k"), [(300, 256), (100, 256), (300, 128), (100, 128)])
@pytest.mark.parametrize("granularity", ["1x128", "128x128"])
def test_the_input_may_have_128x128_scales(device, m, k, granularity):
    x = torch.randn(m, k, device=device) * torch.arange(1, m + 1, device=device)[:, None]
    a = quantize(x, granularity="128x128")
    b = quantize(torch.randn(200, k, device=device), granularity=granularity)
    got = fp8_torch.scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=F32)
    values = fp8_torch.dequantize(*a, "128x128", F32), fp8_torch.dequantize(*b, granularity, F32)
    assert_product(got, *values)


@pytest.mark.parametrize("granularity", ["row", "1x128"])
def test_pad_k_takes_packed_operands_of_any_k(device, granularity):
    a, b = (quantize(torch.randn(n, 588, device=device), granularity=granularity) for n in (5, 24))
    values = [fp8_torch.dequantize(*operand, granularity, F32) for operand in (a, b)]
    got = fp8_torch.scaled_mm(a[0], b[0].T, a[1], b[1].T, out_dtype=F32, pad_k=True)
    assert_product(got, *values)
    if granularity == "row":
        x = values[0].to(BF16)
        assert_product(
            fp8_torch.weight_only_mm(x, b[0].T, b[1].T, None, F32, pad_k=True), x, values[1]
        )
        with pytest.raises(ValueError, match="5×588"):
            fp8_torch.scaled_mm(a[0], b[0][:, :580].T, a[1], b[1].T, pad_k=True)


def test_blocks_start_afresh_in_each_matrix_of_a_stack(device):
    experts, offs = torch.randn(4, 192, 256, device=device), torch.tensor([2, 2, 5, 8]).int()
    b, b_scales = quantize(experts, granularity="128x128", per_matrix=True)
    assert b_scales.shape == (4, 2, 2)
    a, a_scales = quantize(torch.randn(8, 256, device=device), granularity="1x128")
    got = fp8_torch.scaled_grouped_mm(
        a, b.mT, a_scales, b_scales.mT, offs.to(device), out_dtype=F32
    )
    last = fp8_torch.dequantize(*quantize(experts[3], granularity="128x128"), "128x128", F32)
    assert_product(got[5:], fp8_torch.dequantize(a, a_scales, "1x128", F32)[5:], last)
    with pytest.raises(ValueError, match=r"`x` must be G×N×K .* \[192, 256\]"):
        quantize(experts[0], per_matrix=True)


def test_experts_are_converted_unless_the_filter_refuses_them(device):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model, seen = tiny("qwen3_moe", num_key_value_heads=2, **sizes).to(device), {}

    def accepts(layer, name):
        seen[name] = layer.in_features, layer.out_features
        return "layers.0" in name

    convert_to_float8_training(model, "rowwise", accepts, fuse=True)
    assert seen["model.layers.1.mlp.experts"] == (32, 32)
    kinds = [type(layer.mlp.experts) for layer in model.model.layers]
    assert [kind is fp8_torch.Float8Experts for kind in kinds] == [True, False]
    convert_to_float8_training(model, "rowwise")
    tokens = torch.arange(16, device=device)[None]
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
