"""The frozen layer of experts, routing and the gated GEMM."""

import copy
import io

import pytest
import torch
from moe import (
    MODELS,
    ROUTINGS,
    choose,
    mixture,
    relative_error,
    tiny_model,
)

import fp8_torch
from fp8_torch import Float8Experts, FrozenExperts

E4M3 = torch.float8_e4m3fn
# Six roundings to E4M3 reach each output, and each costs 2.7%.
QUANTIZED = 0.08


def layers(device, scheme="row", sizes=(4, 144, 72), **options):
    source = Float8Experts(*sizes, device, torch.bfloat16, **options)
    return source, FrozenExperts.from_float(source, scheme)


def inputs(device, tokens=20, hidden=144, experts=4):
    x = torch.randn(tokens, hidden, device=device, dtype=torch.bfloat16)
    return x, *choose(tokens, experts, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64])
def test_routing_is_a_stable_sort_of_a_range_of_experts(device, dtype):
    choices = torch.tensor([[3, 1], [2, 2], [9, 1], [0, 3]]).to(dtype).to(device)
    offs, rows, tokens = fp8_torch.route(choices, 3, first_expert=1)
    assert offs.tolist() == [2, 4, 6]
    assert rows.tolist() == [[4, 0], [2, 3], [-1, 1], [-1, 5]]
    assert tokens.tolist() == [0, 2, 1, 1, 0, 3, -1, -1]


@pytest.mark.parametrize("scheme", ["row", "tensor", "block"])
@pytest.mark.parametrize(
    ("hidden", "inner", "activation"),
    [(256, 128, "silu"), (137, 201, "gelu"), (48, 8, "gelu_tanh")],
)
def test_it_gives_the_layer(device, scheme, hidden, inner, activation):
    source, layer = layers(device, scheme, (4, hidden, inner), activation=activation)
    x, choices, weights = inputs(device, 60, hidden)
    for routing in ROUTINGS.values():
        args = x, routing(choices), weights
        assert relative_error(layer(*args), mixture(source, *args)) < QUANTIZED
    assert layer(x[:0], choices[:0], weights[:0]).shape == (0, hidden)
    batched = layer(*(it.unflatten(0, (3, 20)) for it in (x, choices, weights)))
    assert torch.equal(batched.flatten(0, 1), layer(x, choices, weights))


def test_shards_with_biases_add_up_and_so_do_their_gradients(device):
    source, whole = layers(device, "block")
    biases = [torch.randn(4, n, device=device) / 4 for n in (144, 144)]
    parts = [*whole.state_dict().values(), *biases]
    shards = [
        FrozenExperts(*(part[first:end] for part in parts), first_expert=first, total_experts=4)
        for first, end in [(0, 1), (1, 4)]
    ]
    x, choices, weights = inputs(device)
    leaves = x.requires_grad_(), weights.requires_grad_()
    got = sum(shard(x, choices, weights) for shard in shards)
    expected = mixture(source, x, choices, weights, biases)
    assert relative_error(got, expected) < QUANTIZED
    gradient = torch.randn_like(got)
    pairs = zip(*(torch.autograd.grad(y, leaves, gradient) for y in (got, expected)), strict=True)
    assert all(relative_error(*pair) < 1.5 * QUANTIZED for pair in pairs)


def test_it_survives_casts_copies_and_saving(device):
    _, layer = layers("cpu", "block", (4, 137, 201))
    layer, args = layer.to(device), inputs(device, hidden=137)
    expected = layer(*args)
    assert torch.equal(copy.deepcopy(layer).half()(*args), expected)
    torch.save(layer.state_dict(), file := io.BytesIO())
    file.seek(0)
    _, other = layers(device, "block", (4, 137, 201))
    other.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(other(*args), expected)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(layer(*args), expected)


def test_it_compiles_and_exports_with_its_gradient(device):
    _, layer = layers(device)
    x, *routing = inputs(device)
    x.requires_grad_()
    expected = layer(x, *routing)
    (gradient,) = torch.autograd.grad(expected.sum(), x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for module in compiled, torch.export.export(layer, (x, *routing)).module():
        got = module(x, *routing)
        assert torch.equal(got, expected)
        assert relative_error(torch.autograd.grad(got.sum(), x)[0], gradient) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["row", "block"])
def test_one_graph_serves_every_routing(scheme):
    _, layer = layers("cuda", scheme, (4, 256, 128))
    x, choices, weights = inputs("cuda", 300, 256)
    captured, graph = choices.clone(), torch.cuda.CUDAGraph()
    layer(x, captured, weights)
    with torch.cuda.graph(graph):
        out = layer(x, captured, weights)
    for routing in ROUTINGS.values():
        captured.copy_(routing(choices))
        graph.replay()
        assert torch.equal(out, layer(x, captured, weights))


def test_bad_arguments_are_named(device):
    _, layer = layers(device)
    x, choices, weights = inputs(device)
    for args, message in [
        ((x[:, :16], choices, weights), "`hidden_states` must have the 144 columns"),
        ((x, weights, weights), "`top_k_index` must be i32"),
        ((x, choices[:3], weights), "`top_k_index` must have a row for each of the 20"),
        ((x, choices, weights[:, :1]), "`top_k_weights` must be 20×2"),
    ]:
        with pytest.raises(ValueError, match=f"FrozenExperts: {message}"):
            layer(*args)
    layer.down_proj_scale = layer.down_proj_scale[:, :5].contiguous()
    with pytest.raises(ValueError, match="FrozenExperts: `down_proj_scale` must be"):
        layer(x, choices, weights)
    with pytest.raises(ValueError, match="`first_expert`"):
        FrozenExperts(*layer.state_dict().values(), first_expert=2, total_experts=4)
    with pytest.raises(ValueError, match="`activation`"):
        FrozenExperts(*layer.state_dict().values(), activation="relu")


@pytest.mark.parametrize("name", MODELS)
def test_it_takes_the_place_of_transformers_experts(device, name):
    experts = tiny_model(name).to(device).model.layers[-1].mlp.experts
    x, *routing = inputs(device, hidden=64, experts=8)
    got = FrozenExperts.from_float(experts)(x.float(), *routing)
    assert relative_error(got, experts(x.float(), *routing)) < QUANTIZED


def test_experts_that_compute_something_else_are_refused():
    experts = tiny_model("qwen3_moe").model.layers[0].mlp.experts
    for attribute, value, reason in [
        ("is_concatenated", False, "interleave"),
        ("act_fn", torch.nn.ReLU(), "neither SiLU nor GELU"),
        ("_apply_gate", lambda both: both.clamp(max=7), "not known to be plain"),
    ]:
        setattr(other := copy.deepcopy(experts), attribute, value)
        with pytest.raises(ValueError, match=reason):
            FrozenExperts.from_float(other)
