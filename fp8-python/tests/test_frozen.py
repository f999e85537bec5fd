"""`FrozenLinear`: its results, and all that a module must survive."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fp8_torch
from fp8_torch import FrozenLinear

SCHEMES = ["row", "tensor", "block", "weight-only", "sparse"]
E4M3 = torch.float8_e4m3fn


def frozen(scheme, device, k=50, n=24, bias=True):
    linear = nn.Linear(k, n, bias, device, torch.bfloat16).requires_grad_(False)
    return FrozenLinear.from_linear(linear, scheme, prune=scheme == "sparse")


def tokens(layer, *leading, dtype=torch.bfloat16):
    return torch.randn(*leading, layer.in_features, device=layer.weight.device, dtype=dtype)


def expected(layer, x):
    """In f64, from the values that the two operands' codes stand for."""
    if layer.activations:
        quantized = fp8_torch.quantize(x.contiguous(), granularity=layer.activations)
        x = fp8_torch.dequantize(*quantized, layer.activations, torch.float32)
    return x.double() @ layer.dequantize(torch.float32).double().T + layer.bias.double()


def assert_near(actual, wanted):
    assert actual.shape == wanted.shape
    assert (actual.double() - wanted).norm() <= 2**-8 * wanted.norm()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("k", "n"), [(1, 1), (50, 24), (256, 130), (588, 8)])
def test_any_size_and_any_strides(device, scheme, k, n):
    layer = frozen(scheme, device, k, n)
    x = tokens(layer, 3, 5)
    wide = torch.cat([x, x], 2)
    for view in [x, x[0, 0], x.transpose(0, 1), wide[..., 1 : k + 1], wide[..., ::2], x[:, :0]]:
        assert_near(layer(view), expected(layer, view))
    assert_near(layer(x[:1].expand(2, 5, k)), expected(layer, x[:1].expand(2, 5, k)))


def test_a_static_scale_and_a_cap_saturate_the_input(device):
    ones, x = torch.ones(1, 16, device=device), torch.full((1, 16), 1000.0, device=device)
    parts = ones.to(E4M3), ones[:, :1], ones[0, :1]
    static = FrozenLinear(*parts, activations="tensor", input_scale=ones[0, :1] / 2)
    assert static(x).item() == 16 * 224 + 1
    assert FrozenLinear(*parts, input_cap=7.0)(x).item() == 16 * 7 + 1
    static.input_scale.mul_(2)
    assert static(x).item() == 16 * 448 + 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_casts_moves_and_copies_keep_the_codes_and_the_scales(device, scheme):
    layer = frozen(scheme, "cpu").to(device)
    x = tokens(layer, 4)
    y = layer(x)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    for clone in [copy.deepcopy(layer), torch.load(file, weights_only=False)]:
        assert clone.weight.data_ptr() != layer.weight.data_ptr()
        assert torch.equal(clone(x), y)
    for change in [nn.Module.float, lambda it: it.type(torch.float32), nn.Module.cpu]:
        assert torch.equal(change(layer).to(device)(x), y)
    assert layer.half().weight_scale.dtype == torch.float32
    assert (layer.codes().dtype, layer.compute_dtype) == (E4M3, torch.float16)
    assert layer(x.half()).dtype == torch.float16


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("how", ["copy", "assign", "to_empty"])
def test_a_state_dict_is_plain_tensors(device, scheme, how):
    saved, layer, file = frozen(scheme, device), frozen(scheme, device), io.BytesIO()
    x = tokens(layer, 4)
    layer(x)
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(state) == ["weight", "weight_scale", "bias"]
    assert (state["weight"].dtype, state["weight"].stride()) == (E4M3, (50, 1))
    if how != "copy":
        layer.to("meta")
    if how == "to_empty":
        layer.to_empty(device=device)
    address = layer.weight.data_ptr()
    layer.load_state_dict(state, assign=how == "assign")
    assert torch.equal(layer(x), saved(x))
    assert how == "assign" or layer.weight.data_ptr() == address


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_a_state_dict_that_does_not_fit_changes_nothing(scheme):
    layer = frozen(scheme, "cpu")
    x = tokens(layer, 2)
    y = layer(x)
    with pytest.raises(RuntimeError, match=r"`weight` must hold codes.*before `quantize_`"):
        layer.load_state_dict(nn.Linear(50, 24).state_dict(), strict=False)
    if scheme == "sparse":
        with pytest.raises(RuntimeError, match=r"`weight` is not 2:4 sparse: row 0"):
            layer.load_state_dict(frozen("row", "cpu").state_dict())
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_repeated_call_gives_the_same_bits_and_errors(device, scheme):
    layer = frozen(scheme, device, 64)
    x = tokens(layer, 3, 5)
    wide = torch.cat([x, x], 2)
    views = [x, x[0, 0], wide[..., 1:65], wide[..., ::2], x[:, :0], x.float(), x[:1], x.half()]
    for view in views:
        with torch.enable_grad():
            wanted = layer(view)
        for _ in range(3):
            y = layer(view)
            assert (y.dtype, y.is_contiguous()) == (view.dtype, True)
            assert torch.equal(y, wanted)
    with pytest.raises(ValueError, match="must have 64 columns"):
        layer(wide)
    with pytest.raises(ValueError, match="f32, f16 or bf16"):
        layer(x.int())
    if device.type == "cuda":
        with pytest.raises(ValueError, match="device"):
            layer(x.cpu())
    assert torch.equal(copy.deepcopy(layer)(views[-1]), y)


@pytest.mark.parametrize("k", [50, 64])
@torch.no_grad()
def test_whatever_is_assigned_is_what_the_next_call_reads(device, k):
    layer, other = frozen("row", device, k), frozen("row", device, k)
    x, old = tokens(layer, 4), weakref.ref(layer.weight.untyped_storage())
    changes = [
        lambda: setattr(layer.weight, "data", other.weight.contiguous()),
        lambda: layer._parameters.update(weight_scale=other.weight_scale),
        lambda: layer.weight_scale.mul_(2),
        lambda: layer._parameters.update(bias=None),
        lambda: layer._parameters.update(bias=other.bias),
        lambda: setattr(layer, "input_cap", 0.5),
    ]
    for change in changes:
        before = [layer(x), layer(x)][1]
        change()
        assert old() is None
        with torch.enable_grad():
            wanted = layer(x)
        assert torch.equal(layer(x), wanted)
        assert not torch.equal(wanted, before)
    layer.weight_scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight_scale"):
        layer(x)


def test_autocast_chooses_the_dtype(device):
    layer = frozen("row", device)
    x = tokens(layer, 4, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(layer(x), layer(x).bfloat16())
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, expected(layer, x))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["eager", "compiled", "exported"])
def test_results_and_gradients_in_each_mode(device, scheme, mode):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    layer = frozen(scheme, device, 50, 50)
    layer.bias.requires_grad_()
    x, gradient, model = tokens(layer, 4).requires_grad_(), tokens(layer, 4), Residual(layer)
    with torch.no_grad():
        wanted = model(x)
    if mode == "compiled":
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif mode == "exported":
        model = torch.export.export(model, (x,)).module()
    y = model(x)
    assert torch.equal(y, wanted)
    for_x, for_bias = torch.autograd.grad(y, [x, model.get_parameter("0.bias")], gradient)
    assert_near(for_x, gradient.double() + gradient.double() @ layer.dequantize().double())
    assert_near(for_bias, gradient.double().sum(0))


def test_a_gradient_that_cannot_be_given_is_an_error():
    layer = frozen("row", "cpu")
    x = tokens(layer, 4)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match=r"FrozenLinear: `torch.func`"):
        torch.vmap(layer)(x)
    with pytest.raises(RuntimeError, match="they are frozen"):
        layer.requires_grad_()(x).sum().backward()


def test_flops_are_counted():
    layer = frozen("row", "cpu")
    with FlopCounterMode(display=False) as counter:
        layer(tokens(layer, 2, 3))
    assert counter.get_total_flops() == 2 * 6 * 24 * 50


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_a_graph_replays_with_new_inputs_and_new_weights(scheme):
    layer, other = frozen(scheme, "cuda"), frozen(scheme, "cuda")
    x, graph = tokens(layer, 4), torch.cuda.CUDAGraph()
    layer(x)
    assert fp8_torch.last_backend() == "cutlass"
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(4, 32)}, r"`weight` must be one of.*torch.float32"),
        ({"weight_scale": torch.ones(4)}, r"`weight_scale` must have.*\(4, 1\).*it is \(4,\)"),
        ({"bias": torch.ones(3)}, r"`bias` must be \(4,\)"),
        ({"activations": "token"}, r"`activations` must be one of.*'token'"),
        ({"input_scale": torch.ones(1)}, r"'tensor' with `input_scale`"),
        ({"input_scale": torch.zeros(1), "activations": "tensor"}, r"finite and positive.*0\.0"),
        ({"input_cap": -1.0}, r"`input_cap` must be finite and positive"),
        ({"sparse": True, "activations": None}, r"`activations` must be one of \['row', 'tensor'"),
        ({"sparse": True}, r"row 0"),
    ],
)
def test_parts_that_do_not_go_together(changes, message):
    parts = {"weight": torch.ones(4, 32).to(E4M3), "weight_scale": torch.ones(4, 1)}
    with pytest.raises(ValueError, match=message):
        FrozenLinear(**{**parts, **changes})


@pytest.mark.parametrize("scheme", ["row", "sparse"])
def test_an_input_that_does_not_fit(scheme):
    layer = frozen(scheme, "cpu")
    with pytest.raises(ValueError, match=r"FrozenLinear: `input` must have 50 columns"):
        layer(torch.ones(2, 64))
    with pytest.raises(ValueError, match=r"FrozenLinear: `input` .*f32, f16 or bf16"):
        layer(torch.ones(2, 50, dtype=torch.int32))
    with pytest.raises(TypeError, match=r"`input` must be a tensor"):
        layer([1.0] * 50)
