import pytest
import torch
from exact import BF16, E4M3, E5M2, F32, codes, scales, values

import fp8_torch
from fp8_torch import list_plans, scaled_mm


def operands(device, m=33, n=48, k=64):
    return {
        "input": codes(m, k, device=device),
        "mat2": codes(n, k, device=device).T,
        "scale_a": scales(m, 1, device=device),
        "scale_b": scales(1, n, device=device),
    }


def product(input, mat2, scale_a, scale_b):
    return (input.double() @ mat2.double() * scale_a * scale_b).float()


@pytest.mark.parametrize("formats", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
@pytest.mark.parametrize("a_shape", [(), (32, 1)])
@pytest.mark.parametrize("b_shape", [(1,), (1, 32)])
def test_each_side_takes_its_own_format_and_scales(device, formats, a_shape, b_shape):
    a, b = (codes(32, 32, device=device, dtype=dtype) for dtype in formats)
    args = a, b.T, scales(*a_shape, device=device), scales(*b_shape, device=device)
    assert torch.equal(scaled_mm(*args, out_dtype=F32), product(*args))


@pytest.mark.parametrize("dtype", [F32, torch.float16, BF16])
@pytest.mark.parametrize("fast", [False, True])
def test_bias_and_output_dtype_can_be_positional(device, dtype, fast):
    args, bias = operands(device), codes(48, device=device, dtype=dtype)
    result = scaled_mm(*args.values(), bias, None, dtype, fast)
    assert result.dtype == dtype
    assert torch.equal(result, (product(**args) + bias).to(dtype))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 16), (0, 8, 16), (5, 0, 16), (3, 17, 0)])
def test_degenerate_shapes(device, m, n, k):
    args = operands(device, m, n, k)
    assert torch.equal(scaled_mm(**args, out_dtype=F32), product(**args))


@pytest.mark.parametrize("k", [64, 320])
@pytest.mark.parametrize("block_cols", [1, 128])
@pytest.mark.parametrize("layout", [lambda s: s, lambda s: s.T.contiguous().T])
def test_block_scales_in_either_layout(device, k, block_cols, layout):
    a, b, blocks = codes(33, k, device=device), codes(200, k, device=device).T, -(-k // 128)
    scale_a = layout(scales(33, blocks, device=device))
    scale_b = layout(scales(blocks, -(-200 // block_cols), device=device))
    expected = values(a, scale_a, (1, 128)) @ values(b, scale_b, (128, block_cols))
    assert torch.equal(scaled_mm(a, b, scale_a, scale_b, out_dtype=F32), expected.float())


def test_leading_axes_flatten(device):
    args = operands(device) | {
        "input": codes(2, 1, 5, 64, device=device),
        "scale_a": scales(2, 1, 5, 1, device=device),
    }
    assert torch.equal(scaled_mm(**args, out_dtype=F32), product(**args))


def test_output_is_fp8_by_default_and_takes_a_multiplier(device):
    ones, one = torch.ones(16, 16, device=device).to(E4M3), torch.ones((), device=device)
    result = scaled_mm(ones, ones.T, one, one, scale_result=one / 2)
    assert result.dtype == E4M3
    assert result.float().unique().tolist() == [8]


def test_column_slices_are_used_in_place(device):
    args = operands(device) | {"input": codes(33, 96, device=device)[:, 16:80]}
    padded = torch.full((33, 60), 7.0, device=device)
    out, expected = padded[:, 3:51], padded.clone()
    expected[:, 3:51] = product(**args)
    assert scaled_mm(**args, out=out) is out
    assert torch.equal(padded, expected)


@pytest.mark.parametrize("dtype", [F32, torch.float16, BF16])
def test_adding_to_the_output_rounds_once(device, dtype):
    args, padded = (
        operands(device, k=512),
        torch.randint(-99, 99, (33, 60), device=device).to(dtype),
    )
    out, expected = padded[:, 3:51], padded.clone()
    expected[:, 3:51] = out + product(**args)
    assert scaled_mm(**args, out=out, add_to_output=True) is out
    assert torch.equal(padded, expected)


def test_adding_needs_a_high_precision_output_with_no_gradient(device):
    args, ones = operands(device), torch.ones(33, 48, device=device, requires_grad=True)
    for out, message in [
        (None, "`add_to_output` needs .* `out` is None"),
        (ones.detach().to(E4M3), "`out` is E4M3, but adding to the output"),
        (ones, "`out` requires a gradient"),
        (ones * 1, "`out` requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=f"scaled_mm: {message}"):
            scaled_mm(**args, out=out, add_to_output=True)
    with torch.no_grad():
        scaled_mm(**args, out=ones, add_to_output=True)
    assert torch.equal(ones, product(**args) + 1)


@pytest.mark.parametrize(
    "option",
    [{"backend": "reference"}, {"overlap": False}, {"batch_invariant": True}, {"sm_limit": 8}],
)
def test_options_keep_the_result(device, option):
    args = operands(device)
    assert torch.equal(scaled_mm(**args, out_dtype=F32, **option), product(**args))


def freed(tensor):
    """A view into the middle of a storage that has lost its memory."""
    both = torch.stack([tensor, tensor])
    view = both[1]
    both.untyped_storage().resize_(0)
    return view


BAD_INPUTS = {
    "freed": (lambda a: {"scale_a": freed(a["scale_a"])}, "`scale_a`.* must not be null"),
    "not FP8": (lambda a: {"input": a["input"].half()}, "`input` must be FP8, but it is f16"),
    "f64 scales": (lambda a: {"scale_a": a["scale_a"].double()}, "`scale_a` is torch.float64"),
    "f16 scales": (lambda a: {"scale_b": a["scale_b"].half()}, "`scale_b`.* must be f32"),
    "swapped scales": (
        lambda a: {"scale_a": a["scale_b"], "scale_b": a["scale_a"]},
        r"`scale_b` must have one element or the shape \[1, 48\].* it is \[33, 1\]",
    ),
    "broadcast scales": (
        lambda a: {"scale_a": a["scale_a"][:1].expand(33, 1)},
        r"`scale_a` must have contiguous.* strides are \[0, 1\]",
    ),
    "row-major mat2": (lambda a: {"mat2": a["mat2"].contiguous()}, "`mat2` must be a column-major"),
    "column-major input": (
        lambda a: {"input": a["input"].T.contiguous().T},
        r"`input` must have contiguous.* strides are \[1, 33\]",
    ),
    "uneven rows": (
        lambda a: {"input": a["input"].view(3, 11, 64)[:, :5], "scale_a": a["scale_a"][0]},
        "`input` must have contiguous, evenly spaced rows",
    ),
    "different K": (lambda a: {"mat2": a["mat2"][:32]}, "scaled_mm: .*33×64.*48×32"),
    "ragged K": (
        lambda a: {"input": a["input"][:, :41], "mat2": a["mat2"][:41]},
        "K must be a multiple of 16",
    ),
    "short bias": (lambda a: {"bias": a["scale_b"][0, :47]}, "`bias`.*47"),
    "small output": (lambda a: {"out": a["scale_a"].new_empty(32, 48)}, "`out`.*32×48"),
    "no memory": (lambda a: {"scale_a": a["scale_a"].to("meta")}, "`scale_a` must be a strided"),
    "sparse": (lambda a: {"scale_a": a["scale_a"].to_sparse()}, "`scale_a` .* torch.sparse_coo"),
    "meta input": (lambda a: {"input": a["input"].to("meta")}, "`mat2` must be on .* meta"),
    "negative limit": (lambda a: {"sm_limit": -1}, "`sm_limit` must be positive, but it is -1"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_named_and_the_next_call_works(device, case):
    args, (change, message) = operands(device), BAD_INPUTS[case]
    with pytest.raises(ValueError, match=message):
        scaled_mm(**args | change(args), out_dtype=F32)
    assert torch.equal(scaled_mm(**args, out_dtype=F32), product(**args))


def test_a_number_is_not_a_scale():
    with pytest.raises(TypeError, match="`scale_a` must be a tensor, but it is a float"):
        scaled_mm(**operands("cpu") | {"scale_a": 1.0})


def test_autograd_notices_a_write_to_out(device):
    out = torch.ones(33, 48, device=device)
    product = out * torch.ones_like(out, requires_grad=True)
    scaled_mm(**operands(device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_inference_mode_can_write_to_out(device):
    with torch.inference_mode():
        args, out = operands(device), torch.empty(33, 48, device=device)
        assert torch.equal(scaled_mm(**args, out=out), product(**args))


def test_the_cpu_has_no_plans():
    args = operands("cpu")
    assert list_plans(args["input"], args["mat2"], BF16) == []


@pytest.mark.gpu
def test_every_listed_plan_can_be_forced():
    args = operands("cuda")
    plans = list_plans(args["input"], args["mat2"], F32)
    assert len(set(plans)) == len(plans) > 1
    for plan in plans:
        out = torch.full((33, 48), torch.nan, device="cuda")
        assert torch.equal(scaled_mm(**args, out=out, plan=plan), product(**args)), plan
    with pytest.raises(ValueError, match="no such plan"):
        scaled_mm(**args, out_dtype=F32, plan="no such plan")


@pytest.mark.gpu
def test_devices_do_not_mix():
    args = operands("cuda")
    with pytest.raises(ValueError, match=r"`bias`.*cuda:0.*cpu"):
        scaled_mm(**args, bias=torch.zeros(48), out_dtype=F32)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["cutlass", "cublaslt"])
def test_it_agrees_with_pytorch(backend):
    args = operands("cuda", 64, 128, 256) | {"out_dtype": BF16}
    assert torch.equal(scaled_mm(**args, backend=backend), torch._scaled_mm(**args))
    assert fp8_torch.last_backend() == backend


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("block_cols", [1, 128])
def test_block_scales_agree_with_pytorch(block_cols):
    a, b = codes(256, 512, device="cuda"), codes(384, 512, device="cuda").T
    scale_b = scales(4, 384, device="cuda") if block_cols == 1 else scales(3, 4, device="cuda").T
    args = a, b, scales(4, 256, device="cuda").T, scale_b
    assert torch.equal(scaled_mm(*args, out_dtype=BF16), torch._scaled_mm(*args, out_dtype=BF16))


@pytest.mark.gpu
def test_a_graph_reads_its_scales_at_each_replay():
    args, graph = operands("cuda"), torch.cuda.CUDAGraph()
    fp8_torch.warm_up()
    with torch.cuda.graph(graph):
        result = scaled_mm(**args, out_dtype=F32)
    for _ in range(2):
        args["scale_a"] *= 2
        graph.replay()
        assert torch.equal(result, product(**args))


@pytest.mark.gpu
def test_work_goes_on_the_current_stream():
    args, side = operands("cuda"), torch.cuda.Stream()
    expected = 2 * scaled_mm(**args, out_dtype=F32)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        args["scale_a"] *= 2
        result = scaled_mm(**args, out_dtype=F32)
    side.synchronize()
    assert torch.equal(result, expected)
