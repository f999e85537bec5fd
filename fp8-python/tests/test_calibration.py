import copy
import itertools
import json
import math

import pytest
import torch
import transformers
from torch import nn

import fp8_torch
from fp8_torch import FrozenLinear, calibrate

pytestmark = pytest.mark.filterwarnings("error:calibrate")
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def llama(blocks=2):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=blocks, initializer_range=0.1)
    return transformers.LlamaForCausalLM(config).eval()


def token_batches(count=2, shape=(4, 32)):
    return [torch.randint(3, 96, shape) for _ in range(count)]


def correlated(tokens, width, device="cpu"):
    """Inputs that lie near a subspace, as real ones do. Otherwise nothing can be compensated."""
    generator = torch.Generator().manual_seed(1)
    basis = torch.randn(width // 8, width, generator=generator)
    return (torch.randn(tokens, width // 8) @ basis + 0.2 * torch.randn(tokens, width)).to(device)


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 48), nn.GELU(), nn.Linear(48, 16))


def sqnr(actual, expected):
    return 20 * math.log10(expected.double().norm() / (actual.double() - expected).norm())


def frozen_layers(model):
    return {name: it for name, it in model.named_modules() if isinstance(it, FrozenLinear)}


def assert_same_state(model, expected):
    state, expected = model.state_dict(), expected.state_dict()
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(tensor.float(), expected[name].float()), name


@pytest.mark.parametrize("scheme", ["row", "tensor", "block", "weight-only", "sparse"])
def test_compensation_beats_plain_rounding_on_other_inputs(device, scheme):
    layer = nn.Linear(202, 136, device=device)
    plain = FrozenLinear.from_linear(layer, scheme, prune=scheme == "sparse")
    weight, other = layer.weight.detach().clone(), correlated(256, 202, device)
    calibrate(layer, correlated(2048, 202, device).split(1024), scheme)
    assert repr(layer) == repr(plain)
    assert layer.weight_scale.shape == plain.weight_scale.shape
    ours, theirs = (sqnr(other @ it.dequantize().T, other @ weight.T) for it in (layer, plain))
    assert ours > theirs + 4


def test_pruning_keeps_the_best_pair_of_correlated_inputs():
    # The first two inputs are nearly equal, so one weight can carry both. Magnitude keeps both.
    x = torch.randn(8192, 4)
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    layer = nn.Linear(4, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0.9, 0.5, 0.01]])
    calibrate(layer, [x], "sparse")
    expected = torch.tensor([[1.9, 0, 0.5, 0]])
    torch.testing.assert_close(layer.dequantize(), expected, rtol=0.07, atol=0)


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_without_compensation_the_model_is_that_of_quantize_(scheme):
    model = llama()
    expected = copy.deepcopy(model)
    conversion = fp8_torch.quantize_(expected, scheme, prune=scheme == "sparse")
    report = calibrate(model, token_batches(), scheme, compensate=False)
    assert_same_state(model, expected)
    assert [layer.name for layer in report.layers] == conversion.converted
    assert report.left == conversion.left


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, **sizes))


def gemma():
    """Its blocks get different masks and positions."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
    heads = {"head_dim": 16, "num_key_value_heads": 1, "initializer_range": 0.1}
    config = transformers.Gemma3TextConfig(**SIZES, **kinds, **heads, num_hidden_layers=2)
    return transformers.Gemma3ForCausalLM(config)


@pytest.mark.parametrize("build", [llama, gpt2, t5, gemma])
def test_the_report_has_the_figures_of_the_two_whole_models(build):
    model, (ids,) = build().train(), token_batches(1)
    original, batch = copy.deepcopy(model).eval(), {"input_ids": ids, "labels": ids}
    batches = [{"input_ids": ids, "labels": ids} for ids in token_batches()]
    spared = "lm_head", "wo"
    report = calibrate(
        model, iter(batches), filter=lambda _, name: not name.endswith(spared), eval_batches=[batch]
    )
    assert all(module.training and "forward" not in vars(module) for module in model.modules())

    name, outputs = report.layers[-1].name, []
    for it in model, original:
        it.get_submodule(name).register_forward_hook(lambda _, __, output: outputs.append(output))
    with torch.no_grad():
        new, old = model.eval()(**batch), original(**batch)
    q, p = new.logits.log_softmax(-1), old.logits.log_softmax(-1)
    assert report.tokens == ids.numel()
    assert report.kl_divergence == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), 1e-3)
    assert report.top_token_agreement == (q.argmax(-1) == p.argmax(-1)).float().mean()
    assert (report.loss, report.original_loss) == pytest.approx((float(new.loss), float(old.loss)))
    assert report.layers[-1].total_sqnr == pytest.approx(sqnr(*outputs), abs=0.01)
    assert all(24 < layer.sqnr < 40 for layer in report.layers)
    assert json.loads(report.to_json())["layers"][-1]["name"] == name
    assert len(report.table().splitlines()) == 2 + len(frozen_layers(model))
    assert report.worst(1)[0].name in str(report)


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_calibration_lowers_the_divergence_of_a_model(device, scheme):
    model, batches, other = llama().to(device), token_batches(2, (32, 32)), token_batches()
    plain = calibrate(copy.deepcopy(model), other, scheme, compensate=False)
    assert calibrate(model, batches, scheme, eval_batches=other).kl_divergence < plain.kl_divergence


def test_a_layer_makes_up_for_the_error_of_the_one_before():
    model, x = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 16)), correlated(4096, 32)
    separate, expected = copy.deepcopy(model), model(x).detach()
    hidden = model[0](x).detach()
    calibrate(separate[0], [x], "sparse")
    calibrate(separate[1], [hidden], "sparse")
    calibrate(model, [x], "sparse")
    assert sqnr(model(x).detach(), expected) > sqnr(separate(x).detach(), expected) + 0.5


def test_a_static_scale_covers_the_largest_input_of_all_batches(device):
    model, batches = mlp().to(device), [torch.randn(8, 32) for _ in range(3)]
    batches[1][2, 5] = -56
    calibrate(model, batches, static=True)
    assert model[0].input_scale.tolist() == [0.125]
    hidden = model[:2](torch.cat(batches).to(device))
    assert model[2].input_scale.item() == pytest.approx(hidden.abs().max().item() / 448)


def test_padding_changes_nothing():
    (ids,), models = token_batches(1), [llama()]
    models.append(copy.deepcopy(models[0]))
    mask = (torch.arange(32) < 20).long().expand(4, 32)
    reports = [
        calibrate(model, [{"input_ids": ids.where(mask > 0, pad), "attention_mask": mask}])
        for pad, model in enumerate(models)
    ]
    assert_same_state(*models)
    assert reports[0] == reports[1]
    assert reports[0].tokens == 80


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_the_worst_layer_is_kept(scheme):
    # The last layer's output is a small difference of large terms, on these inputs.
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 32))
    model[0].bias.data += 50
    model[1].weight.data -= model[1].weight.mean(1, keepdim=True)
    report = calibrate(model, [torch.randn(256, 32)], scheme, keep_worst=1)
    if scheme == "sparse":
        assert [layer.sparse for layer in model] == [True, False, True]
        assert [layer.scheme for layer in report.layers] == ["sparse", "row", "sparse"]
    else:
        assert list(frozen_layers(model)) == ["0", "2"]
        assert report.left == {"1": "it is among the worst layers"}


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(*self.blocks, x)


def assert_reports_its_divergence(model, x):
    expected = model(x).log_softmax(-1)
    report = calibrate(model, [x])
    divergence = (expected.exp() * (expected - model(x).log_softmax(-1))).sum(-1).mean()
    assert report.kl_divergence == pytest.approx(divergence.item(), 1e-2)
    assert len(report.layers) == 3


@pytest.mark.parametrize(
    "wiring",
    [lambda a, b, c, x: c(b(y := a(x)) + y) - y, lambda a, b, c, x: a(b(c(x).add_(1)).mul_(2))],
    ids=["skip connections", "reversed and in place"],
)
def test_blocks_may_be_joined_in_any_way(wiring):
    assert_reports_its_divergence(Wired(wiring), torch.randn(64, 32))


def test_blocks_that_run_twice_are_calibrated_as_one():
    with pytest.warns(UserWarning, match="calibrated as one block"):
        assert_reports_its_divergence(Wired(lambda a, b, c, x: a(c(b(a(x))))), torch.randn(64, 32))


def test_a_block_that_only_later_batches_reach_is_calibrated():
    model = Wired(lambda a, b, c, x: c(b(a(x) if len(x) > 8 else x)))
    report = calibrate(model, [torch.randn(8, 32), torch.randn(64, 32)])
    assert all(layer.sqnr > 25 and not layer.note for layer in report.layers)


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_a_layer_that_no_token_reaches_is_rounded_plainly(scheme):
    model = Wired(lambda a, b, c, x: a(x) + b(x[:0]).sum())
    plain = copy.deepcopy(model)
    fp8_torch.quantize_(plain, scheme, prune=scheme == "sparse")
    with pytest.warns(UserWarning, match="2 of 3 layers .* no token reached it"):
        report = calibrate(model, [torch.randn(64, 32)], scheme, static=True)
    assert_same_state(model.blocks[1:], plain.blocks[1:])
    assert [layer.sqnr for layer in report.worst(2)] == [None, None]
    assert "dynamic activations" in report.worst(1)[0].note


@pytest.mark.parametrize("value", [0, 1e25], ids=["zero", "overflowing"])
def test_singular_moments_give_plain_rounding(device, value):
    layer = nn.Linear(32, 16, device=device)
    plain = FrozenLinear.from_linear(layer)
    with pytest.warns(UserWarning, match="rounded plainly: its inputs' moments are singular"):
        json.loads(calibrate(layer, [torch.full((8, 32), float(value))]).to_json())
    assert_same_state(layer, plain)


@pytest.mark.parametrize("case", ["zero", "constant", "repeated", "one token", "one huge token"])
def test_degenerate_data_does_no_harm_on_ordinary_inputs(case):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(1 if case == "one token" else 512, 64)
    x[:, :2] = {"zero": 0, "constant": 3}.get(case, x[:, 2:3])
    if case == "one huge token":
        x[0, 5], x[0, 6:] = 1e5, 30 * x[0, 6:]
    other = torch.randn(256, 64)
    expected = layer(other).detach()
    calibrate(layer, [x])
    assert sqnr(layer(other), expected) > 26


def test_huge_constant_channels_leave_the_moments_solvable():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(1024, 64)
    x[:, :2] = 1e4
    plain, weight = FrozenLinear.from_linear(layer), layer.weight.detach().clone()
    calibrate(layer, [x[:512]])
    ours, theirs = (sqnr(x[512:] @ it.dequantize().T, x[512:] @ weight.T) for it in (layer, plain))
    assert ours > theirs


def test_tied_weights_get_the_same_codes():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="tied"):
        calibrate(model, [correlated(256, 32)])
    assert torch.equal(model[0].dequantize(), model[1].dequantize())


@pytest.mark.parametrize("scheme", ["row", "tensor", "block"])
def test_each_expert_is_fitted_to_its_own_tokens(device, scheme):
    experts = fp8_torch.Float8Experts(3, 128, 128, device)
    plain = fp8_torch.FrozenExperts.from_float(experts, scheme)
    weight, x = experts.gate_up_proj.detach().clone(), correlated(2048, 128, device)
    # The second expert's tokens lie near another subspace, and the third has none.
    x[1024:] = x[1024:].flip(1)
    batch = x, torch.arange(2048, device=device)[:, None] // 1024, x.new_ones(2048, 1)
    with pytest.warns(UserWarning, match=r"experts \[2\] rounded plainly: no token reached it"):
        calibrate(experts, [batch], scheme)
    assert isinstance(experts, fp8_torch.FrozenExperts)
    decoding = "128x128" if scheme == "block" else scheme, torch.float32
    for expert, tokens in enumerate(x.split(1024)):
        ours, theirs = (
            fp8_torch.dequantize(it.gate_up_proj[expert], it.gate_up_proj_scale[expert], *decoding)
            for it in (experts, plain)
        )
        expected = tokens @ weight[expert].T
        assert sqnr(tokens @ ours.T, expected) > sqnr(tokens @ theirs.T, expected) + 4
    assert torch.equal(experts.down_proj[2].float(), plain.down_proj[2].float())
    assert not torch.equal(experts.down_proj[0].float(), plain.down_proj[0].float())


def test_a_mixture_of_experts_converts_the_layers_that_quantize_does():
    sizes = {"num_local_experts": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **sizes))
    conversion = fp8_torch.quantize_(copy.deepcopy(model))
    report = calibrate(model, token_batches())
    assert {layer.name for layer in report.layers} == set(conversion.converted)
    assert isinstance(model.model.layers[1].mlp.experts, fp8_torch.FrozenExperts)
    assert all(layer.sqnr > 22 for layer in report.layers)


X = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "`batches` must have at least one batch"),
        ({"batches": X}, "`batches` must be a series of batches"),
        ({"batches": ["Some text"]}, "batch 0 of `batches` must be a tensor"),
        ({"batches": [X, X[:0]]}, "batch 1 of `batches` must be a tensor with values"),
        ({"batches": [X, {"input": X * math.nan}]}, "batch 1 of `batches` holds NaN"),
        ({"batches": [X, X * math.inf]}, "input of layer '0' must be finite, but in batch 1"),
        ({"eval_batches": [(X * math.nan,)]}, "batch 0 of `eval_batches` holds NaN"),
        ({"scheme": "int4"}, "`scheme` must be one of"),
        ({"scheme": "block", "static": True}, "`static` goes with the schemes"),
        ({"keep_worst": 2}, "`keep_worst` must be less than the 2 layers"),
        ({"keep_worst": ["0"]}, "`keep_worst` must be a count"),
    ],
)
def test_bad_input_changes_nothing(arguments, message):
    model = mlp()
    original = copy.deepcopy(model)
    with pytest.raises((ValueError, TypeError), match=message):
        calibrate(model, **{"batches": [X], **arguments})
    assert_same_state(model, original)


def test_after_a_failure_each_layer_is_whole_and_a_second_call_finishes():
    model, batches = llama(), token_batches()
    original, norm = copy.deepcopy(model), model.model.layers[1].post_attention_layernorm
    hook = norm.register_forward_hook(lambda _, __, output: output * math.nan)
    with pytest.raises(ValueError, match=r"input of layer 'model.layers.1.mlp.gate_proj'"):
        calibrate(model, batches)
    hook.remove()
    assert len(frozen_layers(model.model.layers[0])) == 7
    assert_same_state(model.model.layers[1], original.model.layers[1])
    assert len(calibrate(model, batches).layers) == 7
    assert sqnr(model(batches[0]).logits.detach(), original(batches[0]).logits.detach()) > 18


def test_autocast_leaves_the_solver_in_f32():
    layers, x = [nn.Linear(32, 16)], correlated(256, 32)
    layers.append(copy.deepcopy(layers[0]))
    calibrate(layers[0], [x])
    with torch.autocast("cpu"):
        calibrate(layers[1], [x])
    assert_same_state(*layers)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_one_block_at_a_time_visits_the_gpu(scheme):
    model, batches, seen = llama(3).bfloat16(), token_batches(), []
    blocks = model.model.layers
    blocks[1].mlp.register_forward_pre_hook(
        lambda *_: seen.append([next(block.parameters()).is_cuda for block in blocks])
    )
    on_cpu = calibrate(copy.deepcopy(model), batches, scheme)
    seen.clear()
    report = calibrate(model, batches, scheme, device="cuda")
    assert {tuple(it) for it in seen} == {(False, True, False)}
    assert not any(it.is_cuda for it in itertools.chain(model.parameters(), model.buffers()))
    assert report.kl_divergence == pytest.approx(on_cpu.kl_divergence, rel=0.3)
    assert model(batches[0]).logits.isfinite().all()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Muon])
def test_fine_tuning_keeps_the_pattern_and_freezes(device, optimizer):
    model, x = mlp(34).to(device), torch.randn(256, 34, device=device)
    target = model(x).detach()
    calibrate(model, [x], "sparse")
    zeros, before = model[0].dequantize() == 0, sqnr(model(x).detach(), target)
    with torch.no_grad():
        model(x)
    model = copy.deepcopy(fp8_torch.convert_to_sparse_training(model))
    steps = optimizer([model[0].weight, model[2].weight], lr=2e-3)
    for _ in range(30):
        nn.functional.mse_loss(model(x), target).backward()
        steps.step()
        steps.zero_grad()
    fp8_torch.quantize_(model, "sparse", prune=optimizer is torch.optim.Muon)
    assert [layer.sparse for layer in frozen_layers(model).values()] == [True, True]
    assert sqnr(model(x).detach(), target) > before + 0.5
    assert optimizer is torch.optim.Muon or not model[0].dequantize()[zeros].any()


def test_a_fused_model_can_be_fine_tuned():
    model, (ids,) = llama(1), token_batches(1)
    calibrate(model, [ids], "sparse")
    fp8_torch.convert_to_sparse_training(model)(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    with torch.no_grad():
        trained = model(ids).logits
        fp8_torch.quantize_(model, "sparse")
        assert sqnr(model(ids).logits, trained) > 20


def test_fine_tuning_needs_a_sparse_layer():
    with pytest.raises(ValueError, match="must have sparse layers"):
        fp8_torch.convert_to_sparse_training(mlp())
