"""The ops under PyTorch's tracers. Compiling is slow, so each test compiles many ops at once."""

import pytest
import torch
from exact import BF16, E4M3, F32, codes, scales
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fp8_torch
from fp8_torch import _native


def inputs(device, m=24):
    return {
        "x": codes(m, 128, device=device, dtype=BF16),
        "w": codes(2, 32, 128, device=device),
        "w_scales": scales(2, 32, 1, device=device),
        "indices": torch.randperm(m, device=device).int(),
        "offs": torch.tensor([5, m], device=device).int(),
    }


def inference(x, w, w_scales, indices, offs):
    """Calls every op but those of the layers."""
    residual, seen = x.clone(), x.new_zeros((), dtype=F32)
    normed = fp8_torch.RmsNorm(x, residual=residual, residual_out=residual)
    a, a_scales = fp8_torch.quantize(normed, granularity="row", amax_out=seen)
    tokens, token_scales = fp8_torch.quantize(fp8_torch.Gather(x, indices), granularity="row")
    experts = fp8_torch.scaled_grouped_mm(tokens, w.mT, token_scales, w_scales.mT, offs)
    sparse = fp8_torch.sparse_compress(w[0], w_scales[0], prune=True)
    padded, total = x.new_zeros(len(x), 40), x[:, :32].float()
    fp8_torch.scaled_mm(a, w[0].T, a_scales, w_scales[0].T, out=padded[:, 8:])
    before = 2 * total
    for out in total, padded[:, :32]:
        fp8_torch.scaled_mm(a, w[1].T, a_scales, w_scales[1].T, out=out, add_to_output=True)
    return (
        residual,
        seen,
        padded,
        before,
        total,
        fp8_torch.scaled_mm(a, w[1].T, a_scales, w_scales[1].T, out_dtype=F32),
        fp8_torch.bmm_fp8(a, w.mT, a_scales, w_scales.mT, BF16),
        fp8_torch.weight_only_mm(x, w[0].T, w_scales[0].T),
        fp8_torch.combine_rows(experts, indices[:, None], a_scales),
        fp8_torch.sparse_linear(a, a_scales, sparse),
        fp8_torch.cast(fp8_torch.sparse_decompress(sparse), F32),
        fp8_torch.amax(fp8_torch.sparse_prune(x), "column"),
        fp8_torch.count_codes(a),
        fp8_torch.dequantize(*fp8_torch.quantize_both(x, E4M3, "1x128")[1], "1x128"),
    )


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fp8":
            self.calls[op] = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
        return op(*args, **kwargs or {})


@pytest.fixture
def _comparable(monkeypatch):
    """opcheck compares with `allclose`, which takes no FP8, and compares unwritten padding too."""

    def allclose(a, b, real=torch.allclose, **options):
        return real(a.float(), b.float(), **options)

    def new_empty(tensor, *args, real=torch.Tensor.new_empty, **options):
        fill = options.get("dtype") == torch.uint8
        return (torch.Tensor.new_zeros if fill else real)(tensor, *args, **options)

    monkeypatch.setattr(torch, "allclose", allclose)
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(_native, "empty", lambda x, shape, dtype: x.new_empty(shape, dtype=dtype))


@pytest.mark.usefixtures("_comparable")
def test_the_ops_pass_opcheck(device):
    arguments, layer = inputs(device), fp8_torch.Float8Linear(128, 32, device=device)
    mlp = fp8_torch.Float8GatedMLP(128, 32, device=device)
    with Recorder() as recorder:
        inference(**arguments)
        x = arguments["x"].requires_grad_()
        (layer(fp8_torch.fake_quantize(x)).sum() + mlp(fp8_torch.RmsNorm(x)).sum()).backward()

    assert len(recorder.calls) >= 20
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args)


def test_inference_compiles_to_one_graph_for_any_number_of_rows(device):
    compiled = torch.compile(inference, fullgraph=True, dynamic=True)
    for m, stance in ((24, "default"), (50, "fail_on_recompile")):
        arguments = inputs(device, m)
        with torch.compiler.set_stance(stance):
            results = compiled(**arguments)
        torch.testing.assert_close(results, inference(**arguments), rtol=0, atol=0)


def test_compiled_code_adds_to_its_argument(device):
    a, b, one = codes(24, 64, device=device), codes(32, 64, device=device).T, scales(device=device)

    @torch.compile(fullgraph=True)
    def accumulate(out):
        fp8_torch.scaled_mm(a, b, one, one, out=out, add_to_output=True)

    total = torch.ones(24, 32, device=device)
    accumulate(total)
    accumulate(total)
    assert torch.equal(total, 1 + 2 * fp8_torch.scaled_mm(a, b, one, one, out_dtype=F32))


def test_training_compiles_with_autocast_and_checkpointing(device):
    names = "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"
    layers = nn.Sequential(*(fp8_torch.Float8Linear(48, 48, recipe=name) for name in names))
    layers.to(device)[1].weight.requires_grad_(False)
    frozen, block_scales = codes(200, 48, device=device).T, scales(2, 1, device=device).T

    def model(x):
        with torch.autocast(device.type, BF16):
            y = checkpoint(layers, fp8_torch.fake_quantize(x), use_reentrant=False)
            return fp8_torch.weight_only_mm(layers[0](y), frozen, block_scales)

    def step(forward, x):
        y = forward(x)
        leaves = x, layers[0].weight, layers[1].bias, layers[2].weight, layers[3].weight
        return y, *torch.autograd.grad(y, leaves, torch.ones_like(y))

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for m, stance in ((24, "default"), (200, "fail_on_recompile")):
        x = torch.randn(m, 48, device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = step(compiled, x)
        torch.testing.assert_close(results, step(model, x), rtol=0, atol=0)


def test_meta_tensors_get_shapes_alone():
    layer = fp8_torch.Float8Linear(16, 32, device="meta")
    layer(torch.empty(2, 5, 16, device="meta")).sum().backward()
    assert layer.weight.grad.shape == (32, 16)


@pytest.mark.gpu
def test_the_compiler_s_cuda_graphs_replay_a_layer():
    layer = fp8_torch.Float8Linear(64, 32, device="cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(24, 64, device="cuda")
        with torch.no_grad():
            assert torch.equal(compiled(x), layer(x))
