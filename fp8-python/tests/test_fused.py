"""Shared inputs, fused norms and activations, and codes that are kept."""

import copy
import functools

import pytest
import torch
from exact import BF16, F32
from test_conversion import tiny
from test_linear import RECIPES, assert_same, batch, sqnr, step
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fp8_torch
from fp8_torch import (
    Float8GatedMLP,
    Float8Linear,
    Float8RmsNormLinear,
    RmsNorm,
    convert_to_float8_training,
    keep_weight_codes,
    shared_linear,
)
from fp8_torch._training import _operands, _recompute


def saved_bytes(call, *known):
    """Of all that autograd saves but the `known` tensors."""
    saved, known = {}, {tensor.data_ptr() for tensor in known}
    # Holding each tensor keeps a later one from getting its address.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.update({t.data_ptr(): t}), id):
        call()
    return sum(tensor.nbytes for address, tensor in saved.items() if address not in known)


@pytest.mark.parametrize("name", RECIPES)
def test_a_shared_input_is_saved_once_and_changes_no_code(device, name):
    layers = nn.ModuleList(Float8Linear(256, n, device=device, recipe=name) for n in (144, 130))
    x, gradient = batch(device, 2, 128, k=256, n=274)
    apart = step(layers, x, gradient, lambda x: torch.cat([layer(x) for layer in layers], -1))
    shared = step(layers, x, gradient, lambda x: torch.cat(shared_linear(x, *layers), -1))
    torch.testing.assert_close(shared[1], apart[1])
    assert_same((shared[0], *shared[2:]), (apart[0], *apart[2:]))
    assert not any(y._is_view() for y in shared_linear(x, *layers))
    share = saved_bytes(lambda: shared_linear(x, *layers), *layers.parameters()) / x.nbytes
    assert round(share, 1) == (1 if name == "rowwise_with_gw_hp" else 0.3)


class Block(nn.Module):
    def __init__(self, name, bias, k=136, hidden=200):
        super().__init__()
        self.first = Float8RmsNormLinear(k, [k, k], bias, recipe=name)
        self.gain = nn.Parameter(torch.rand(k) + 0.5)
        self.mlp = Float8GatedMLP(k, hidden, bias, recipe=name)
        nn.init.uniform_(self.first.norm.weight, 0.5, 1.5)

    def forward(self, x):
        a, b = self.first(x)
        return self.mlp(RmsNorm(a + 2 * b, self.gain))

    def unquantized(self, x):
        def linear(layer, x):
            return functional.linear(x, layer.weight, layer.bias)

        a, b = (linear(layer, self.first.norm(x)) for layer in self.first.layers)
        x, mlp = functional.rms_norm(a + 2 * b, x.shape[-1:], self.gain, 1e-5), self.mlp
        hidden = functional.silu(linear(mlp.gate_proj, x)) * linear(mlp.up_proj, x)
        return linear(mlp.down_proj, hidden)


@pytest.mark.parametrize(("dtype", "bias"), [(BF16, False), (F32, True)])
@pytest.mark.parametrize("name", RECIPES)
def test_fused_modules_are_as_close_to_f32_as_their_layers(device, name, dtype, bias):
    block = Block(name, bias).to(device, dtype)
    x, gradient = batch(device, 3, 50, k=136, n=136, dtype=dtype)
    exact = copy.deepcopy(block).float()
    expected = step(exact, x.detach().float().requires_grad_(), gradient.float(), exact.unquantized)
    fused, calls = step(block, x, gradient), []
    for layer in (*block.first.layers, *block.mlp.children()):
        layer.register_forward_hook(lambda *_: calls.append(1))
    for got, apart, right in zip(fused, step(block, x, gradient), expected, strict=True):
        assert got.dtype == dtype
        assert sqnr(got, right) >= min(sqnr(apart, right) - 2, 40)
    assert len(calls) == 5


@pytest.mark.parametrize("name", RECIPES)
def test_frozen_parameters_no_rows_and_a_nan(device, name):
    block = Block(name, False, 16, 24).to(device)
    x, gradient = batch(device, 20, n=16)
    _, *expected = step(block, x, gradient)
    for index, tensor in enumerate((x, *block.parameters())):
        tensor.requires_grad_(False)
        torch.testing.assert_close(
            step(block, x, gradient)[1:], (*expected[:index], *expected[index + 1 :])
        )
        tensor.requires_grad_()
    assert not any(result.any() for result in step(block, *batch(device, 0, n=16)))
    gradient[1, 2] = torch.nan
    assert all(result.isnan().any() for result in step(block, x, gradient)[1:])


def test_the_mlp_saves_neither_its_norm_nor_its_activation(device):
    mlp, (x, _) = Float8GatedMLP(64, 128, device=device), batch(device, 256, k=64)
    size = saved_bytes(lambda: mlp(RmsNorm(x)), x, *mlp.parameters())
    assert size == 256 * (2 * 128 + 1) * 4


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("shape", [(1, 8), (301, 392), (256, 256)])
def test_recomputed_values_are_quantized_as_their_recipe_says(device, shape, name, dtype):
    def random(*shape):
        return torch.randn(shape, device=device)

    spread = (random(shape[0], 1) + random(shape[1])).exp()
    gradient, gate, up = ((random(*shape) * scale).to(dtype) for scale in (spread, 3, 1))
    gain, inverse, casts = random(shape[1]), random(shape[0], 1).abs(), _operands.CASTS[name]
    hidden, *gradients = _recompute.gated_values(gradient.float(), gate.float(), up.float())
    expected = [(gate * inverse * gain, casts.input_t, True), (hidden, casts.input_t, True)]
    for values in gradients:
        expected += [(values, casts.gradient, False), (values, casts.gradient_t, True)]
    parts = _recompute.NORMALIZED.new(gate, inverse, gain, name)
    parts += _recompute.GATED.new(gradient, gate, up, name)
    for codes, scales, (values, cast, transpose) in zip(
        parts[::2], parts[1::2], expected, strict=True
    ):
        right = _operands.quantize_as(values, cast, transpose)
        got, right = (
            fp8_torch.dequantize(*q, cast.granularity, F32) for q in ((codes, scales), right)
        )
        # A value near a tie may round the other way.
        assert torch.isclose(got, right, rtol=1e-3, atol=0).float().mean() > 0.99
        assert sqnr(got, right) > 35


def test_bad_input_is_named(device):
    mlp, x = Float8GatedMLP(16, 32, device=device), torch.ones(4, 16, device=device)
    with pytest.raises(ValueError, match=r"`input` must have 16 columns.* \[4, 15\]"):
        mlp(x[:, :15])
    with pytest.raises(TypeError, match="Float8GatedMLP: `input` must be a tensor or an `RmsNorm`"):
        mlp([1.0])
    with pytest.raises(ValueError, match="shared_linear: the norm takes no `residual`"):
        shared_linear(RmsNorm(x, residual=x), mlp.up_proj)


@pytest.mark.filterwarnings("error:fp8_torch")
def test_fused_modules_compile_to_one_graph(device):
    block = Block("rowwise", False, 32, 48).to(device, BF16)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, stance in ((24, "default"), (50, "fail_on_recompile")):
        x, gradient = batch(device, m, k=32, dtype=BF16)
        with torch.compiler.set_stance(stance):
            results = step(block, x, gradient, compiled.forward)
        torch.testing.assert_close(results, step(block, x, gradient))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_conversion_fuses_transformers_models_under_their_own_names(device, family, monkeypatch):
    plain = tiny(family, intermediate_size=48, num_key_value_heads=1, head_dim=16).to(device)
    apart, fused = (
        convert_to_float8_training(copy.deepcopy(plain), "rowwise", fuse=fuse)
        for fuse in (False, True)
    )
    fused = copy.deepcopy(fused)
    assert list(fused.state_dict()) == list(plain.state_dict())
    tokens = torch.randint(64, (2, 24), device=device)

    def gradients(model):
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    got, expected = gradients(fused), gradients(plain)
    assert sqnr(got, expected) >= sqnr(gradients(apart), expected) - 2
    sizes = [saved_bytes(functools.partial(m, tokens), *m.parameters()) for m in (fused, apart)]
    assert sizes[0] < sizes[1]
    alone, real = [], fp8_torch._linear.linear
    monkeypatch.setattr(fp8_torch._linear, "linear", lambda *args: alone.append(1) or real(*args))
    fused(tokens)
    assert len(alone) == 3, "only each o_proj and the head run by themselves"
    run = functools.partial(fused, tokens, use_cache=False)
    kept = saved_bytes(run, *fused.parameters())
    fused.gradient_checkpointing_enable()
    assert_same(gradients(fused), got)
    assert saved_bytes(run, *fused.parameters()) < kept
    assert fused.eval().generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (2, 26)


@pytest.fixture
def weight_casts(monkeypatch):
    """Grows by one whenever a weight is quantized."""
    calls, real = [], _operands.quantize_matrix
    monkeypatch.setattr(_operands, "quantize_matrix", lambda *args: calls.append(1) or real(*args))
    return calls


@pytest.mark.parametrize("name", RECIPES)
def test_kept_codes_serve_micro_batches_and_recomputation(device, name, weight_casts):
    layer = Float8Linear(200, 136, device=device, recipe=name)
    batches = [batch(device, 131, k=200, n=136) for _ in range(3)]
    expected = [step(layer, *one) for one in batches]
    with keep_weight_codes():
        recomputed = functools.partial(checkpoint, layer, use_reentrant=False)
        assert_same([step(layer, *one, recomputed) for one in batches], expected)
    assert len(weight_casts) == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_a_load_or_the_end_of_the_scope_drops_the_codes(device, compiles, weight_casts):
    layer, x = Float8Linear(16, 32, device=device), torch.randn(4, 16, device=device)
    forward = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)

    def check(casts):
        for _ in range(2):
            y = forward(x)
            assert_same(y, fp8_torch._linear.linear(x, layer.weight, layer.bias, layer.recipe))
        assert len(weight_casts) == casts
        return y

    with keep_weight_codes():
        check(1).sum().backward()
        optimizer.step()
        check(2)
        layer.load_state_dict(nn.Linear(16, 32).state_dict())
        check(3)
    layer.weight.data.mul_(2)
    with keep_weight_codes():
        check(4)


@pytest.mark.gpu
def test_a_graph_captures_no_kept_codes():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        block = Block("rowwise", False).to("cuda", BF16)
        x, gradient = batch("cuda", 200, k=136, n=136, dtype=BF16)
        with keep_weight_codes():
            step(block, x, gradient)
            with torch.cuda.graph(graph, stream=stream):
                captured = step(block, x, gradient)
        block.mlp.up_proj.weight.data.normal_()
        graph.replay()
        assert_same(captured, step(block, x, gradient))
