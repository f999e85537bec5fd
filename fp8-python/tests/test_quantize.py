import pytest
import torch
import torch.nn.functional as F
from exact import BF16, E4M3, E5M2, F32

from fp8_torch import (
    Gather,
    LayerNorm,
    RmsNorm,
    Scaled,
    SiluMul,
    amax,
    cast,
    count_codes,
    dequantize,
    fake_quantize,
    quantize,
    quantize_both,
)

FORMATS = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
SHAPE = (256, 384)
BLOCKS = {
    "tensor": SHAPE,
    "row": (1, SHAPE[1]),
    "column": (SHAPE[0], 1),
    "1x128": (1, 128),
    "128x1": (128, 1),
    "128x128": (128, 128),
}


def block_amax(x, granularity):
    return F.max_pool2d(x.float().abs().cpu()[None], BLOCKS[granularity])[0]


def spread(per_block, granularity):
    return torch.kron(per_block.cpu(), torch.ones(BLOCKS[granularity]))


def saturate(values, dtype=E4M3):
    largest = torch.finfo(dtype).max
    return values.float().cpu().clamp(-largest, largest).to(dtype)


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert torch.equal(a.cpu().float(), b.cpu().float())


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("granularity", BLOCKS)
def test_dynamic_scaling_follows_the_formula(device, dtype, granularity):
    x = torch.randn(SHAPE, device=device, dtype=BF16)
    largest = block_amax(x, granularity)
    multipliers = torch.full_like(largest, torch.finfo(dtype).max) / largest
    codes, scales = quantize(x, dtype, granularity)
    expected = saturate(x.cpu().float() * spread(multipliers, granularity), dtype)
    assert_same([codes, scales, amax(x, granularity)], [expected, 1 / multipliers, largest])
    values = expected.float() * spread(scales, granularity)
    assert_same([dequantize(codes, scales, granularity)], [values.to(BF16)])


def test_given_tensors_replace_dynamic_scaling(device):
    x, three = torch.randn(5, 15, device=device), torch.tensor([3.0], device=device)
    seen = torch.zeros((), device=device)
    assert_same(quantize(x, multiplier=three, amax_out=seen)[:1], [saturate(x * three)])
    assert seen == x.abs().max()
    assert_same(quantize(x, scale=three), [saturate(x / three), three[None]])
    assert_same(quantize(x, amax=three, power_of_two=True)[:1], [saturate(x * 128)])


@pytest.mark.parametrize(
    ("rule", "multiplier"),
    [({"margin": 2}, 16), ({"max_amax": 3.5}, 128), ({"max_multiplier": 2}, 2)],
)
def test_the_rule_shapes_the_multiplier(device, rule, multiplier):
    assert quantize(torch.tensor([7.0], device=device), **rule)[1] == 1 / multiplier


@pytest.mark.parametrize("granularity", BLOCKS)
def test_transposes_and_requantizing_equal_plain_quantizing(device, granularity):
    x = torch.randn(130, 200, device=device)
    straight, transposed = quantize_both(x, E5M2, granularity)
    assert_same(straight, quantize(x, E5M2, granularity))
    assert_same(transposed, quantize(x.T.contiguous(), E5M2, granularity))
    assert_same(transposed, quantize(x, E5M2, granularity, transpose=True))
    values = dequantize(*straight, granularity, F32)
    assert_same(
        quantize(Scaled(*straight, granularity), E4M3, "row"), quantize(values, E4M3, "row")
    )


def test_producers_match_pytorch(device):
    x, other = torch.randn(2, 3, 7, 1368, device=device)
    weight, bias = torch.randn(2, 1368, device=device)
    for source, values in [
        (LayerNorm(x, weight, bias, 0.5), F.layer_norm(x, [1368], weight, bias, 0.5)),
        (RmsNorm(x, weight, 0.5, other), F.rms_norm(x + other, [1368], weight, 0.5)),
        (SiluMul(x, other), F.silu(x) * other),
    ]:
        codes, scales = quantize(source, granularity="row")
        torch.testing.assert_close(scales * 448, values.abs().amax(-1, True), rtol=1e-4, atol=0)
        # Half a step of E4M3 is at most a sixteenth of a normal value.
        torch.testing.assert_close(codes.float() * scales, values, rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_residual_sum_is_kept(device, in_place):
    x, residual = torch.randn(2, 4, 64, device=device, dtype=BF16)
    total = x + residual
    out = residual[:] if in_place else torch.empty_like(x)
    assert_same(quantize(RmsNorm(x, residual=residual, residual_out=out)), quantize(RmsNorm(total)))
    assert torch.equal(out, total)


@pytest.mark.parametrize("granularity", BLOCKS)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 5), (3, 5, 200)])
def test_scales_have_the_library_s_shape_at_any_rank(device, granularity, shape):
    x = torch.ones(shape, device=device)
    torch.testing.assert_close(dequantize(*quantize(x, E4M3, granularity), granularity, F32), x)


@pytest.mark.parametrize("granularity", ["tensor", "row", "1x128"])
def test_gathering_equals_indexing(device, granularity):
    x = torch.randn(5, 200, device=device)
    indices = torch.tensor([[4, 0, -1], [2, 2, 1]], dtype=torch.int32, device=device)
    rows = x[indices] * (indices >= 0)[..., None]
    assert_same(quantize(Gather(x, indices), E4M3, granularity), quantize(rows, E4M3, granularity))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_gradient_passes_straight_through(device, dtype):
    x, gradient = torch.randn(2, 8, 16, device=device, dtype=dtype)
    rounded = fake_quantize(x.requires_grad_(), E5M2, "row")
    assert torch.equal(rounded, dequantize(*quantize(x, E5M2, "row"), "row", dtype))
    assert torch.equal(torch.autograd.grad(rounded, x, gradient)[0], gradient)


def test_casts_saturate_unless_told_not_to(device):
    x = torch.tensor([0.3, -1e6], device=device)
    assert cast(cast(x, E4M3), F32).tolist() == [0.3125, -448]
    assert cast(x, E5M2, saturate=False).float().tolist() == [0.3125, -torch.inf]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x, BF16), "`dtype` must be FP8, but it is bf16"),
        (lambda x: quantize(x, granularity="rows"), '`granularity` .* "rows"'),
        (lambda x: quantize(x.T), "`x` must have contiguous"),
        (lambda x: quantize(x, scale=x, amax=x), "at most one"),
        (lambda x: quantize(x, scale=x[0, :1], power_of_two=True), "`scale` is used as given"),
        (lambda x: quantize(x, margin=-1), "`margin` .* -1"),
        (lambda x: quantize(x, multiplier=x[0]), "`multiplier` must be 1×1 .* 16"),
        (lambda x: quantize(RmsNorm(x, x[0, :15])), "`weight` .* 16.* 15"),
        (lambda x: quantize(Scaled(x, x, "row")), "`codes` must be FP8"),
        (lambda x: cast(x.to(E4M3), E5M2), "E4M3 to E5M2"),
    ],
)
def test_bad_input_names_its_cause(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 16, device=device))


def test_a_negated_view_is_not_read_with_the_wrong_sign():
    x = torch.tensor([[1j], [2j]]).conj().imag
    with pytest.raises(ValueError, match=r"cast: `x` .* negated view"):
        cast(x, E4M3)
    assert cast(x.resolve_neg(), E4M3).float().tolist() == [[-1.0], [-2.0]]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_wait_for_its_parent_s_threads():
    x = torch.randn(1024, 1024)
    expected = amax(x, "row")
    loader = torch.utils.data.DataLoader(
        [x],
        batch_size=None,
        collate_fn=lambda x: amax(x, "row"),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=30,
    )
    assert_same(list(loader), [expected])


@pytest.mark.gpu
def test_a_capture_with_a_workspace_replays():
    x = torch.randn(512, 1024, device="cuda")
    quantize(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = quantize(x)
    x.uniform_(0, 100)
    graph.replay()
    assert_same(captured, quantize(x.cpu()))


@pytest.mark.parametrize("dtype", FORMATS)
def test_counts_show_both_ends_of_the_range(device, dtype):
    x = torch.tensor([1e9, -1e9, 1.0, 1e-9, -1e-9, 0.0], device=device).repeat(16, 1)
    counts = count_codes(cast(x, dtype))
    assert (counts.dtype, counts.tolist()) == (torch.int64, [48, 32])
    with pytest.raises(ValueError, match="count_codes: `codes` must be FP8"):
        count_codes(x)
