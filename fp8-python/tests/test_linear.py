import copy
import functools
import pickle

import pytest
import torch
from exact import BF16, F32
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from fp8_torch import Float8Linear, Recipe, _native, convert_to_float8_training
from fp8_torch._training import _passes

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"]


def sqnr(got, expected):
    return 20 * torch.log10(expected.float().norm() / (got.float() - expected.float()).norm())


def step(layer, x, gradient, forward=None):
    """The output, then the gradients of all that needs one."""
    y = (forward or layer)(x)
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, gradient)


def batch(device, *rows, k=16, n=32, dtype=F32):
    x, gradient = (torch.randn(*rows, cols, device=device, dtype=dtype) for cols in (k, n))
    return x.requires_grad_(), gradient


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("rows", "dtype", "bias"),
    [((16,), F32, True), ((2, 16), torch.float16, False), ((3, 2, 16), BF16, True)],
)
def test_two_steps_accumulate_close_to_linear(device, name, emulate, rows, dtype, bias):
    plain = nn.Linear(16, 32, bias, device, dtype)
    ours = Float8Linear.from_linear(copy.deepcopy(plain), Recipe(name, emulate=emulate))
    x, gradient = batch(device, *rows, dtype=dtype)
    results = []
    for layer in (ours, plain):
        x.grad = None
        layer(x).sum().backward()
        y = layer(x)
        y.backward(gradient)
        results.append((y, x.grad, layer.weight.grad))
    for got, expected, floor in zip(*results, (18, 17, 17), strict=True):
        assert got.dtype == dtype
        assert sqnr(got, expected) >= floor
    if bias:
        torch.testing.assert_close(ours.bias.grad, plain.bias.grad)


@pytest.mark.parametrize("name", RECIPES)
def test_what_is_saved_or_recomputed_changes_no_bit(device, name):
    layer = Float8Linear(200, 3, device=device, recipe=name)
    x, gradient = batch(device, 131, k=200, n=3)
    expected = step(layer, x, gradient)
    for reentrant in (False, True):
        x.grad = layer.weight.grad = layer.bias.grad = None
        checkpoint(layer, x, use_reentrant=reentrant).backward(gradient)
        assert_same((x.grad, layer.weight.grad, layer.bias.grad), expected[1:])
    other = Float8Linear.from_linear(layer, Recipe(name, save_quantized_input=False))
    assert_same(step(other, x, gradient), expected)


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_tensor_leaves_the_other_gradients_alone(device, frozen):
    layer, (x, gradient) = Float8Linear(16, 32, device=device), batch(device, 5)
    y, *expected = step(layer, x, gradient)
    (x, layer.weight, layer.bias)[frozen].requires_grad_(False)
    del expected[frozen]
    assert_same(step(layer, x, gradient), (y, *expected))


def test_the_input_is_saved_in_fp8_and_only_if_it_is_needed(device):
    layer = Float8Linear(256, 8, device=device, dtype=BF16)
    x, _ = batch(device, 1024, k=256, dtype=BF16)

    def saved_share():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            layer(x)
        return round(sum(sizes) / x.nbytes, 1)

    assert saved_share() == 0.5
    with torch.inference_mode():
        assert saved_share() == 0
        assert layer(x).shape == (1024, 8)
    layer.weight.requires_grad_(False)
    assert saved_share() == 0


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_autocast_sets_the_output_s_dtype_alone(device, name, dtype):
    plain = nn.Linear(16, 32, device=device)
    x, gradient = batch(device, 16)
    with torch.autocast(device.type, dtype):
        layers = Float8Linear.from_linear(plain, name), plain
        results = [step(layer, x, gradient.to(dtype)) for layer in layers]
    assert [result.dtype for result in results[0]] == [dtype, F32, F32, F32]
    assert all(sqnr(*pair) >= 17 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("name", RECIPES)
def test_autocast_saves_an_input_of_any_width(device, name):
    plain = nn.Linear(41, 32, device=device)
    x, gradient = torch.randn(50, 41, device=device), torch.randn(50, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        layers = Float8Linear.from_linear(plain, name), plain
        results = [step(layer, x, gradient.bfloat16()) for layer in layers]
    assert all(sqnr(*pair) >= 17 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("name", RECIPES)
def test_a_large_saved_input_is_freed_early_and_changes_no_bit(device, name, monkeypatch):
    layer, (x, gradient) = Float8Linear(16, 32, device=device, recipe=name), batch(device, 3, 20)
    expected = step(layer, x, gradient)
    monkeypatch.setattr(_passes, "WORTH_FREEING", 0)
    assert_same(step(layer, x, gradient), expected)
    checkpointed = functools.partial(checkpoint, layer, use_reentrant=False)
    assert_same(step(layer, x, gradient, checkpointed), expected)

    y, freed, resume = layer(x), [], _native.linear_resume
    saved = StorageWeakRef(y.grad_fn.saved_tensors[-1].untyped_storage())
    monkeypatch.setattr(
        _native, "linear_resume", lambda *args: (freed.append(saved.expired()), resume(*args))
    )
    for retain_graph in (True, False):
        gradients = torch.autograd.grad(y, (x, *layer.parameters()), gradient, retain_graph)
        assert_same(gradients, expected[1:])
    assert freed == [False, True]


@pytest.mark.parametrize("name", RECIPES)
def test_no_rows_give_zeros_and_a_nan_shows(device, name):
    layer = Float8Linear(16, 32, device=device, recipe=name)
    y, grad_x, *parameters = step(layer, *batch(device, 0))
    assert (y.shape, grad_x.shape) == ((0, 32), (0, 16))
    assert not any(gradient.any() for gradient in parameters)

    x, gradient = batch(device, 4)
    gradient[1, 2] = torch.nan
    assert all(result.isnan().any() for result in step(layer, x, gradient)[1:])


def test_a_vector_and_a_transposed_input_work(device):
    layer, (x, gradient) = Float8Linear(16, 32, device=device), batch(device, 8)
    assert_same(step(layer, x.T.contiguous().T, gradient), step(layer, x, gradient))
    assert_same(step(layer, x[0], gradient[0])[2:], step(layer, x[:1], gradient[:1])[2:])


def test_a_layer_prints_its_casts_and_is_stored_like_linear():
    layer = Float8Linear(3, 3)
    assert "i:dyn_ten_e4m3,w:dyn_ten_e4m3,go:dyn_ten_e5m2" in repr(layer)
    nn.Linear(3, 3).load_state_dict(layer.state_dict())
    assert_same(pickle.loads(pickle.dumps(layer))(torch.eye(3)), layer(torch.eye(3)))


def test_bad_input_is_named(device):
    layer = Float8Linear(16, 32, device=device)
    with pytest.raises(ValueError, match=r"4×15"):
        layer(torch.ones(4, 15, device=device))
    with pytest.raises(ValueError, match=r"`input` is torch\.float64"):
        layer(torch.ones(4, 16, device=device, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(batch(device, 4)[0]).sum(), layer.weight, create_graph=True)
    with pytest.raises(TypeError, match="`input` must be a tensor, but it is a list"):
        layer([1.0])
    with pytest.raises(ValueError, match=r"`name` must be one of .* 'rows'"):
        Float8Linear(16, 32, recipe="rows")


def test_sparse_and_nested_inputs_are_named():
    layer, x = Float8Linear(16, 32), torch.ones(4, 16)
    nested = torch.nested.nested_tensor([x, x[:3]], layout=torch.jagged)
    for input, kind in [(x.to_sparse(), "sparse_coo"), (nested, "nested")]:
        with pytest.raises(ValueError, match=f"`input` must be a strided tensor.*{kind}"):
            layer(input)


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_conversion_filters_by_name_and_keeps_weights_ties_and_hooks():
    tied, calls = nn.Linear(3, 3), []
    tied.register_forward_hook(lambda *_: calls.append(1))
    block = nn.Sequential()
    block.lin1, block.lin2, block.own = tied, nn.Linear(3, 3), Doubling(3, 3)
    model = nn.Sequential(block, tied)
    parameters, recipe = list(model.parameters()), Recipe("rowwise", fast_accum=True)

    with pytest.warns(UserWarning, match=r"'0\.own': `Doubling` is a subclass"):
        assert convert_to_float8_training(model, recipe, lambda _, name: name != "0.lin2") is model

    assert [type(layer) for layer in block] == [Float8Linear, nn.Linear, Doubling]
    assert model[1].recipe == recipe
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model(torch.ones(3)).shape == (3,)
    assert len(calls) == 2


def test_a_wrapped_forward_stops_the_conversion():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].forward = functools.partial(model[1].forward)
    with pytest.raises(ValueError, match="layer '1' has a `forward` of its own"):
        convert_to_float8_training(model)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]


def test_a_root_converts_unless_it_has_children():
    root = convert_to_float8_training(nn.Linear(3, 3))
    assert isinstance(root, Float8Linear)
    root.child = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"no children.*child"):
        convert_to_float8_training(root)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_graph_replays_both_passes_on_new_data(name):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        layer = Float8Linear(256, 384, device="cuda", dtype=BF16, recipe=name)
        x, gradient = batch("cuda", 200, k=256, n=384, dtype=BF16)
        step(layer, x, gradient)
        with torch.cuda.graph(graph, stream=stream):
            captured = step(layer, x, gradient)
        x.detach().normal_(0, 100)
        gradient.normal_()
        graph.replay()
        assert_same(captured, step(layer, x, gradient))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_step_that_repeats_is_replayed_on_its_new_values(name):
    layer = Float8Linear(256, 384, device="cuda", dtype=BF16, recipe=name)
    batches = [batch("cuda", 200, k=256, n=384, dtype=BF16) for _ in range(24)]
    weights = [index * torch.randn_like(layer.weight) for index in range(1, 25)]
    # Each batch has addresses of its own, so none of these steps is replayed.
    expected, before = [], _native.count_replays()
    for one, weight in zip(batches, weights, strict=True):
        layer.weight.detach().copy_(weight)
        expected.append([result.cpu() for result in step(layer, *one)])
    assert _native.count_replays() == before

    x, gradient = batches[0]
    for one, weight, results in zip(batches, weights, expected, strict=True):
        for tensor, values in zip((x, gradient, layer.weight), (*one, weight), strict=True):
            tensor.detach().copy_(values.detach())
        assert_same([result.cpu() for result in step(layer, x, gradient)], results)
    # One pass alone would be replayed at most 16 times.
    assert _native.count_replays() - before > 16


@pytest.mark.gpu
def test_a_pass_that_alternates_between_workspaces_is_replayed():
    x, weight = torch.randn(2, 256, 256, device="cuda", dtype=BF16)
    arguments = x, weight, None, BF16, "rowwise", False, "nothing", False
    out, saved = torch.ops.fp8.linear_forward(*arguments)
    expected, before = out.clone(), _native.count_replays()
    # The allocator gives each stream memory of its own.
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 12:
        out.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.ops.fp8.linear_forward_into(out, saved, *arguments)
        stream.synchronize()
        assert_same(out, expected)
    assert _native.count_replays() - before >= 6


@pytest.mark.gpu
def test_a_replay_serves_other_tensors_and_recipes_at_the_same_addresses():
    def check(recipe):
        layer = Float8Linear(2048, 384, device="cuda", dtype=BF16, recipe=recipe)
        x, gradient = batch("cuda", 200, k=2048, n=384, dtype=BF16)
        # A pass that comes only once in each round is never replayed.
        copies = x.detach().clone().requires_grad_(), gradient.clone()
        expected = [result.cpu() for result in step(layer, *copies)]
        for _ in range(12):
            assert_same([result.cpu() for result in step(layer, x, gradient)], expected)

    before = _native.count_replays()
    # The allocator gives a new stream memory of its own, and `empty_cache` unmaps it.
    with torch.cuda.stream(torch.cuda.Stream()):
        for recipe in [Recipe(), Recipe(fast_accum=True), Recipe("rowwise")] * 3:
            check(recipe)
            torch.cuda.empty_cache()
    assert _native.count_replays() > before
