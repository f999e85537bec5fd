"""No derivative stops silently, and PyTorch's tools see the ops or say that they cannot."""

import warnings

import pytest
import torch
from exact import BF16, F32, codes
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fp8_torch
from fp8_torch import Float8Linear, fake_quantize, quantize, scaled_mm, weight_only_mm

F16 = torch.float16


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


@pytest.fixture(params=["Float8Linear", "Float8GatedMLP", "fake_quantize", "weight_only_mm"])
def residual(request, device):
    weight, one = codes(32, 32, device=device), torch.ones((), device=device)
    branches = {
        "Float8Linear": Float8Linear(32, 32, device=device),
        "Float8GatedMLP": fp8_torch.Float8GatedMLP(32, 16, device=device),
        "fake_quantize": fake_quantize,
        "weight_only_mm": lambda x: weight_only_mm(x, weight.T, one),
    }
    return Residual(branches[request.param]), torch.randn(8, 32, device=device, dtype=BF16)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_forward_tangent_is_refused(residual, grad_mode):
    model, x = residual
    with forward_ad.dual_level(), torch.set_grad_enabled(grad_mode):
        with pytest.raises(RuntimeError, match="forward-mode AD is not supported"):
            model(forward_ad.make_dual(x, x))
        assert model(x).shape == x.shape


@pytest.mark.filterwarnings("ignore:fp8_torch. an input needs a gradient")
def test_an_exported_model_infers_and_refuses_a_gradient(residual):
    model, x = residual
    exported = torch.export.export(model, (x.requires_grad_(),)).module()
    y = exported(x)
    assert torch.equal(y, model(x))
    with pytest.raises(RuntimeError, match="no derivative outside its layer"):
        y.sum().backward()


def test_torch_func_says_that_it_is_not_supported(residual):
    model, x = residual
    for transformed in torch.vmap(model), torch.func.grad(lambda x: model(x).sum()):
        with pytest.raises(RuntimeError, match=r"`torch\.func`'s transforms.* not supported"):
            transformed(x)
    assert torch.equal(torch.func.functional_call(model, model.state_dict(), x), model(x))


def test_no_result_is_written_over_a_tensor_that_needs_a_gradient(device):
    a, one = codes(16, 16, device=device), torch.ones((), device=device)
    x = torch.ones(16, 16, device=device, dtype=BF16)
    out = x.clone().requires_grad_() * 1
    for name, call in [
        ("scaled_mm: `out`", lambda: scaled_mm(a, a.T, one, one, out=out)),
        ("weight_only_mm: `out`", lambda: weight_only_mm(x, a.T, one, out=out)),
        ("quantize: `residual_out`", lambda: quantize(fp8_torch.RmsNorm(x, None, 1e-5, out, out))),
    ]:
        with pytest.raises(ValueError, match=f"{name} requires a gradient"):
            call()
        assert torch.equal(out, x)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_block_of_plain_ops_is_detached_with_one_warning(device, compiles):
    weight = nn.Parameter(torch.randn(32, 32, device=device))

    def branch(x):
        (a, a_scale), (b, b_scale) = quantize(x), quantize(weight)
        return scaled_mm(a, b.T, a_scale, b_scale, out_dtype=F32)

    branch = torch.compile(branch, backend="aot_eager", fullgraph=True) if compiles else branch
    x = torch.randn(8, 32, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", module="fp8_torch")
        branch(x.detach())
        fp8_torch.amax(x)
        assert not [one for one in caught if "Float8Linear" in str(one.message)]
        assert not any(branch(x).requires_grad for _ in range(3))
    shown = len([one for one in caught if "use `Float8Linear`" in str(one.message)])
    # The compiler changes the filters as it traces, and Python then forgets what it has shown.
    assert shown >= 1 if compiles else shown == 1


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_fake_quantize_does_not_overflow(device, dtype, power_of_two):
    largest = torch.finfo(dtype).max
    x = torch.tensor([[largest], [-largest], [63488], [torch.nan]], device=device, dtype=dtype)
    y = fake_quantize(x, granularity="row", power_of_two=power_of_two)
    torch.testing.assert_close(y, x, rtol=2**-4, atol=0, equal_nan=True)


def test_a_gradient_beyond_f16_reaches_an_f16_input(device):
    x = torch.ones(1, 16, device=device, dtype=F16, requires_grad=True)
    weight = torch.ones(1, 16, device=device).to(torch.float8_e4m3fn)
    y = weight_only_mm(x, weight.T, torch.tensor(2**-4, device=device), out_dtype=F32)
    y.backward(torch.full_like(y, 1e5))
    assert torch.equal(x.grad, torch.full_like(x, 6250))


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_pytorch_s_ops(device):
    x, one = torch.randn(2, 8, 32, device=device, requires_grad=True), torch.ones((), device=device)
    product = 2 * 16 * 32 * 48
    layer, mlp = Float8Linear(32, 48, device=device), fp8_torch.Float8GatedMLP(32, 48).to(device)
    assert flops(lambda: layer(x).sum().backward()) == 3 * product
    assert flops(lambda: layer(x.detach()).sum().backward()) == 2 * product
    assert flops(lambda: mlp(x).sum().backward()) == 9 * product
    a, b = codes(2, 8, 32, device=device), codes(2, 48, 32, device=device)
    offs = torch.tensor([3, 16], dtype=torch.int32, device=device)
    sparse = fp8_torch.sparse_compress(b[0], one, prune=True)
    for call in [
        lambda: scaled_mm(a, b[0].T, one, one),
        lambda: scaled_mm(a, b[0].T, one, one, out=torch.empty(2, 8, 48, device=device)),
        lambda: weight_only_mm(a.to(BF16), b[0].T, one),
        lambda: fp8_torch.bmm_fp8(a, b.mT, one, one, BF16),
        lambda: fp8_torch.scaled_grouped_mm(a.flatten(0, 1), b.mT, one, one, offs),
        lambda: fp8_torch.sparse_linear(a, one, sparse),
    ]:
        assert flops(call) == product


@pytest.mark.parametrize("which", [0, 1], ids=["output", "workspace"])
def test_a_full_allocator_raises_both_kinds_of_error(which, monkeypatch):
    layer, x, real = Float8Linear(16, 16), torch.ones(4, 16), torch.Tensor.new_empty

    def new_empty(tensor, size, **options):
        # Without a gradient nothing is saved, so any bytes that are asked for are the workspace.
        if which == 0 or (options["dtype"] == torch.uint8 and size[0]):
            raise torch.OutOfMemoryError("no room")
        return real(tensor, size, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    with torch.no_grad(), pytest.raises(torch.OutOfMemoryError, match="no room") as caught:
        layer(x)
    assert isinstance(caught.value, MemoryError)


@pytest.mark.gpu
def test_a_full_gpu_raises_both_kinds_of_error():
    a, one = codes(1 << 20, 16, device="cuda"), torch.ones((), device="cuda")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        scaled_mm(a, a.T, one, one)
    assert isinstance(caught.value, MemoryError)
