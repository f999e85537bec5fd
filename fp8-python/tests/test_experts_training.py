"""The grouped linear layer, and the layer of experts that trains."""

import copy

import pytest
import torch
from moe import MODELS, ROUTINGS, choose, mixture, relative_error, tiny_model
from torch.utils.checkpoint import checkpoint

import fp8_torch
from fp8_torch import Float8Experts, Recipe, grouped_linear

E4M3 = torch.float8_e4m3fn
RECIPES = ["rowwise", "blockwise"]
# The relative error of precise accumulation, on normal data.
PRECISE = 2e-4
# Up to twelve roundings to E4M3 reach a gradient of a gated MLP, and each costs 2.7%.
QUANTIZED = 0.11


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def grouped_step(device, function=grouped_linear, **options):
    torch.manual_seed(0)
    x = torch.randn(300, 137, device=device, requires_grad=True)
    weight = torch.randn(4, 41, 137, device=device, requires_grad=True)
    if options.pop("given_codes", False):
        options["codes"] = fp8_torch.grouped_weight_codes(weight, options["recipe"])
    y = function(x, weight, offsets([1, 1, 160, 300], device), **options)
    return y, *torch.autograd.grad(y, (x, weight), torch.randn_like(y))


def step(layer, function, x, choices, weights):
    """The output, and every gradient."""
    leaves = x.requires_grad_(), weights.requires_grad_(), *layer.parameters()
    y = function(x, choices, weights)
    return y, *torch.autograd.grad(y, leaves, x.detach().roll(1, 0))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_expert_is_a_dense_layer(device, recipe):
    def each_by_itself(x, weight, offs):
        layer = fp8_torch.Float8Linear(137, 41, False, "meta", recipe=recipe)
        groups = zip(x.tensor_split(offs[:-1].tolist()), weight, strict=True)
        return torch.cat([torch.func.functional_call(layer, {"weight": w}, x) for x, w in groups])

    got, expected = grouped_step(device, recipe=recipe), grouped_step(device, each_by_itself)
    assert all(relative_error(*pair) < PRECISE for pair in zip(got, expected, strict=True))
    assert not got[2][1].any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_way_to_run_gives_the_same_bits(device, recipe):
    expected = grouped_step(device, recipe=recipe)
    compiled = torch.compile(grouped_linear, fullgraph=True, backend="aot_eager", dynamic=True)
    results = [
        grouped_step(device, recipe=recipe),
        grouped_step(device, recipe=Recipe(recipe, save_quantized_input=False)),
        grouped_step(device, recipe=recipe, given_codes=True),
        grouped_step(device, compiled, recipe=recipe),
    ]
    with fp8_torch.keep_weight_codes():
        results.append(grouped_step(device, recipe=recipe))
    assert all(all(map(torch.equal, result, expected)) for result in results)


def test_the_scope_keeps_the_codes_of_a_parameter_alone(device):
    x, weight = torch.randn(8, 16, device=device), torch.randn(2, 16, 16, device=device)
    offs, weight = offsets([3, 8], device), torch.nn.Parameter(weight)
    with fp8_torch.keep_weight_codes():
        before = grouped_linear(x, weight, offs)
        # Compiled code overwrites a computed weight's memory in this way, with no new version.
        computed = weight.detach().clone()
        grouped_linear(x, computed, offs)
        for it in weight, computed:
            it.data.mul_(2)
        assert torch.equal(grouped_linear(x, weight, offs), before)
        assert torch.equal(grouped_linear(x, computed, offs), 2 * before)
    assert torch.equal(grouped_linear(x, weight, offs), 2 * before)


def test_frozen_operands_and_autocast(device):
    x, weight = torch.randn(8, 16, device=device), torch.randn(2, 32, 16, device=device)
    for trained in x, weight:
        trained.requires_grad_()
        with torch.autocast(device.type, torch.bfloat16):
            y = grouped_linear(x, weight, offsets([3, 8], device))
        expected = torch.cat([x[:3] @ weight[0].T, x[3:] @ weight[1].T])
        gradients = [torch.autograd.grad(it.sum(), trained)[0] for it in (y, expected)]
        assert (y.dtype, gradients[0].dtype) == (torch.bfloat16, torch.float32)
        assert relative_error(*gradients) < 0.05
        trained.requires_grad_(False)


def test_bad_arguments_are_named(device):
    x, weight = torch.randn(8, 16, device=device), torch.randn(2, 32, 16, device=device)
    offs = offsets([3, 8], device)
    for args, message in [
        ((x, weight, offs, "tensorwise"), "`recipe` must be one of"),
        ((x, weight[0], offs), "`weight` must be E×N×K"),
        ((x[None], weight, offs), "`input` must be M×K"),
        ((x, weight.mT, offs), "`input` must be 8×32"),
        ((x, weight, offs.long()), "`offs` must be a vector of 2 i32"),
    ]:
        with pytest.raises(ValueError, match=f"grouped_linear: {message}"):
            grouped_linear(*args)
    with pytest.raises(ValueError, match=r"`codes` must be those of .* 'blockwise', but"):
        grouped_linear(x, weight, offs, "blockwise", codes=fp8_torch.grouped_weight_codes(weight))


def test_groups_along_k_take_pytorchs_form(device):
    ends, (m, n) = [0, 37, 37, 200, 290], (24, 40)
    a, b = (torch.randn(rows, 300, device=device).to(E4M3) for rows in (m, n))
    scale_a, scale_b = (torch.rand(5 * rows, device=device) + 0.5 for rows in (m, n))
    operands = a, b.T, scale_a, scale_b, offsets(ends, device)
    got = fp8_torch.scaled_grouped_mm(*operands, out_dtype=torch.float32)
    groups = zip(*(it.double().tensor_split(ends, 1)[:-1] for it in (a, b)), strict=True)
    products = torch.stack([a @ b.T for a, b in groups])
    assert relative_error(got, products * scale_a.view(5, m, 1) * scale_b.view(5, 1, n)) < PRECISE
    with pytest.raises(ValueError, match="`scale_b` must have 200 values"):
        fp8_torch.scaled_grouped_mm(a, b.T, scale_a, scale_a, operands[-1])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_gradients_reach_the_tokens_the_router_and_the_experts(device, recipe, routing):
    layer = Float8Experts(4, 137, 72, device, recipe=recipe)
    choices, weights = choose(150, 4, device)
    args = torch.randn(150, 137, device=device), ROUTINGS[routing](choices), weights
    got, expected = step(layer, layer, *args), step(layer, lambda *it: mixture(layer, *it), *args)
    for one, other in zip(got, expected, strict=True):
        assert relative_error(one, other) < QUANTIZED
        assert not one[other == 0].any()
    assert all(map(torch.equal, got, step(layer, layer, *args)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_tokens_a_nan_token_and_thousands_of_experts(device, recipe):
    layer = Float8Experts(2000, 16, 8, device, recipe=recipe)
    x, (choices, weights) = torch.randn(50, 16, device=device), choose(50, 2000, device)
    y, _, _, *gradients = step(layer, layer, x[:0], choices[:0], weights[:0])
    assert y.shape == (0, 16)
    assert not any(gradient.any() for gradient in gradients)

    clean = layer(x, choices, weights)
    assert relative_error(clean, mixture(layer, x, choices, weights)) < QUANTIZED
    x[0, 3] = torch.nan
    spoiled = layer(x, choices, weights)
    assert spoiled[0].isnan().all()
    assert torch.equal(spoiled[1:], clean[1:])


def test_it_compiles_whole(device):
    layer = Float8Experts(4, 48, 32, device)
    args = torch.randn(30, 48, device=device), *choose(30, 4, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    pairs = zip(step(layer, compiled, *args), step(layer, layer, *args), strict=True)
    assert all(relative_error(*pair) < 0.02 for pair in pairs)


@pytest.mark.parametrize("name", MODELS)
def test_conversion_reaches_transformers_experts(device, name):
    plain = tiny_model(name).to(device)
    model = fp8_torch.convert_to_float8_training(
        copy.deepcopy(plain), "rowwise", lambda _, name: name.endswith(".experts")
    )
    assert isinstance(model.model.layers[-1].mlp.experts, Float8Experts)
    assert model.state_dict().keys() == plain.state_dict().keys()
    tokens = torch.randint(64, (4, 16), device=device)
    for each in plain, model:
        each(tokens, labels=tokens).loss.backward()
    for key in "gate.weight", "experts.gate_up_proj", "experts.down_proj":
        gradients = (it.model.layers[-1].mlp.get_parameter(key).grad for it in (model, plain))
        assert relative_error(*gradients) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_whole_step_replays_from_one_graph_while_the_routing_changes(recipe):
    class Trainer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.router = torch.nn.Linear(256, 8, device="cuda")
            self.experts = Float8Experts(8, 256, 128, "cuda", recipe=recipe)
            self.optimizer = torch.optim.AdamW(self.parameters(), 1e-2, capturable=True)

        def forward(self, x):
            self.optimizer.zero_grad()
            largest, choices = self.router(x).topk(2)
            (self.experts(x, choices, largest.softmax(-1)) - x).square().mean().backward()
            self.optimizer.step()
            return choices

    eager, captured, graph = Trainer(), Trainer(), torch.cuda.CUDAGraph()
    x, stream = torch.randn(500, 256, device="cuda"), torch.cuda.Stream()
    eager(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured(x)
    with torch.cuda.graph(graph, stream=stream):
        choices = captured(x)
    counts = set()
    # The last batch is one token, so that two experts get all of it.
    for tokens in 500, 500, 1:
        x.copy_(torch.randn(tokens, 256, device="cuda"))
        graph.replay()
        assert torch.equal(choices, eager(x))
        assert all(map(torch.equal, captured.parameters(), eager.parameters()))
        counts.add(tuple(choices.flatten().bincount(minlength=8).tolist()))
    assert len(counts) == 3


@pytest.mark.gpu
def test_a_small_qwen3_moe_trains_as_in_bf16():
    """The tokens are a Markov chain, so the loss has a floor to approach."""
    steps, vocabulary = 200, 256
    odds = torch.randn(vocabulary, vocabulary, device="cuda").mul(3).softmax(-1)
    columns = [torch.randint(vocabulary, (steps * 16,), device="cuda")]
    while len(columns) < 64:
        columns.append(odds[columns[-1]].multinomial(1)[:, 0])
    batches = torch.stack(columns, 1).chunk(steps)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    initial = tiny_model("qwen3_moe", vocab_size=vocabulary, **sizes).cuda()

    def final_loss(recipe):
        model = copy.deepcopy(initial)
        if recipe:
            fp8_torch.convert_to_float8_training(model, recipe, lambda _, name: name != "lm_head")
            assert isinstance(model.model.layers[0].mlp.experts, Float8Experts)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        assert losses[-1] < 0.75 * losses[0]
        return float(torch.stack(losses[-20:]).mean())

    expected, got = final_loss(None), [final_loss(recipe) for recipe in RECIPES]
    print(f"bf16 ends at {expected:.4f}, and {RECIPES} at {got}")
    assert got == pytest.approx([expected] * 2, rel=0.02)


def test_recomputation_and_a_second_backward_pass_give_the_same_bits(device):
    layer = Float8Experts(4, 48, 32, device)
    args = torch.randn(30, 48, device=device), *choose(30, 4, device)
    expected = step(layer, layer, *args)
    recomputed = step(layer, lambda *it: checkpoint(layer, *it, use_reentrant=False), *args)
    assert all(map(torch.equal, recomputed, expected))
    loss = layer(*args).sum()
    first, second = (
        torch.autograd.grad(loss, layer.down_proj, retain_graph=True) for _ in range(2)
    )
    assert torch.equal(*first, *second)
