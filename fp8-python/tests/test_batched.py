import pytest
import torch
from exact import BF16, E5M2, F32, codes, scales, values

from fp8_torch import (
    autotune,
    bmm_fp8,
    compute_capability,
    last_backend,
    reset_autotune,
    scaled_grouped_mm,
)

G, M, N, K = 3, 20, 144, 256


def int32(items, device):
    return torch.tensor(items, dtype=torch.int32, device=device)


@pytest.mark.parametrize("a_shape", [(), (1, 1, 1), (G, 1, 1), (G, M, 1)])
@pytest.mark.parametrize("b_shape", [(1,), (G, 1, 1), (G, 1, N)])
def test_a_batch_takes_scales_for_the_tensor_each_matrix_or_each_row(device, a_shape, b_shape):
    a, b = codes(G, M, K, device=device), codes(G, N, K, device=device, dtype=E5M2).mT
    a_scale, b_scale = scales(*a_shape, device=device), scales(*b_shape, device=device)
    result = bmm_fp8(a, b, a_scale, b_scale, F32)
    assert torch.equal(result.double(), values(a, a_scale) @ values(b, b_scale))


@pytest.mark.parametrize("shared", [lambda w: w, lambda w: w.expand(G, K, N)])
def test_heads_share_a_weight_and_write_side_by_side(device, shared):
    a, w = codes(M, G, K, device=device).transpose(0, 1), codes(N, K, device=device).T
    one, out = torch.ones((), device=device), torch.empty(M, G, N, device=device).transpose(0, 1)
    assert bmm_fp8(a, shared(w), one, one, F32, out) is out
    assert torch.equal(out, a.float() @ w.float())


@pytest.mark.parametrize("shape", [(0, M, K), (G, 0, K), (G, M, 0), (1, 1, 16)])
def test_degenerate_batches(device, shape):
    a, b = codes(*shape, device=device), codes(shape[0], N, shape[2], device=device).mT
    a_scale, b_scale = scales(*shape[:2], 1, device=device), scales(device=device)
    result = bmm_fp8(a, b, a_scale, b_scale, F32)
    assert torch.equal(result.double(), values(a, a_scale) @ values(b, b_scale))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend",
    [
        "cutlass",
        "auto",
        *(pytest.param(v, marks=pytest.mark.hopper) for v in ("cublaslt", "cudnn")),
    ],
)
def test_each_back_end_serves_a_batch_tuned_or_not(backend):
    a, b = codes(G, 48, K, device="cuda"), codes(G, 64, K, device="cuda").mT
    a_scale, b_scale = scales(device="cuda"), scales(device="cuda")
    expected = (values(a, a_scale) @ values(b, b_scale)).to(BF16)
    assert torch.equal(bmm_fp8(a, b, a_scale, b_scale, BF16, backend=backend), expected)
    gpu = compute_capability()
    chosen = "cutlass" if gpu < (8, 9) or gpu == (9, 0) else "cublaslt"
    assert last_backend() == backend.replace("auto", chosen)
    try:
        with autotune(vendors=True):
            assert torch.equal(bmm_fp8(a, b, a_scale, b_scale, BF16, backend=backend), expected)
    finally:
        reset_autotune()


def grouped_operands(device, rows, blocks):
    """The operands, and each expert's product with all of its candidate rows."""
    x, w = codes(*rows, K, device=device), codes(G, N, K, device=device)
    if blocks:
        x_scales, w_scales = scales(*rows, 2, device=device), scales(G, 2, 2, device=device)
        real = values(x, x_scales, (1, 128)), values(w, w_scales, (128, 128))
        return (x, w.mT, x_scales, w_scales.mT), (real[0] @ real[1].mT).float()
    x_scales, w_scales = scales(*rows, device=device), scales(G, N, device=device)
    real = values(x, x_scales[..., None]), values(w, w_scales[..., None])
    return (x, w.mT, x_scales, w_scales), (real[0] @ real[1].mT).float()


@pytest.mark.parametrize("blocks", [False, True])
def test_offsets_end_groups_of_any_size(device, blocks):
    operands, products = grouped_operands(device, [M], blocks)
    bias, out = codes(G, N, device=device, dtype=F32), torch.full((M, N), 7.0, device=device)
    expected = out.clone()
    expected[:5], expected[5:18] = products[0, :5] + bias[0], products[2, 5:18] + bias[2]
    scaled_grouped_mm(*operands, int32([5, 5, 18], device), bias, out=out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("blocks", [False, True])
def test_counts_mask_each_group_and_without_them_every_row_is_used(device, blocks):
    operands, products = grouped_operands(device, [G, M], blocks)
    counts, out = int32([M, 0, 3], device), torch.full((G, M, N), 7.0, device=device)
    scaled_grouped_mm(*operands, counts=counts, expected_rows=8, out=out)
    used = torch.arange(M, device=device) < counts[:, None]
    assert torch.equal(out, torch.where(used[..., None], products, 7))
    assert torch.equal(scaled_grouped_mm(*operands), products.to(BF16))


BAD_GROUPS = {
    "i64 offsets": (lambda a: {"offs": a["offs"].long()}, "`offs` must be a vector of 3 i32"),
    "few offsets": (lambda a: {"offs": a["offs"][:2]}, "vector of 3 i32"),
    "no offsets": (lambda a: {"offs": None}, "without `offs`, `input` must be G×M×K"),
    "counts too": (lambda a: {"counts": a["offs"]}, "`offs` or `counts`"),
    "four axes": (lambda a: {"mat2": a["mat2"][None]}, "`mat2` G×K×N"),
    "row-major": (lambda a: {"mat2": a["mat2"].contiguous()}, "`mat2` must be a column-major"),
    "few scales": (lambda a: {"scale_b": a["scale_b"][:2]}, "`scale_b`"),
    "negative hint": (lambda a: {"expected_rows": -1}, "`expected_rows` .* -1"),
}


@pytest.mark.parametrize("case", BAD_GROUPS)
def test_bad_groups_are_named(device, case):
    operands, _ = grouped_operands(device, [M], blocks=False)
    args = dict(zip(["input", "mat2", "scale_a", "scale_b"], operands, strict=True))
    args["offs"], (change, message) = int32([5, 5, M], device), BAD_GROUPS[case]
    with pytest.raises(ValueError, match=message):
        scaled_grouped_mm(**args | change(args))


def test_bad_batches_are_named(device):
    a, one = codes(G, M, K, device=device), torch.ones((), device=device)
    with pytest.raises(ValueError, match="as many matrices"):
        bmm_fp8(a, a[:2].mT, one, one, BF16)
    with pytest.raises(ValueError, match=r"`out`.* must not overlap"):
        bmm_fp8(a, a.mT, one, one, F32, torch.empty(M, M, device=device).expand(G, M, M))
    with pytest.raises(ValueError, match=r'bmm_fp8: .*"blas"'):
        bmm_fp8(a, a.mT, one, one, BF16, backend="blas")


@pytest.mark.gpu
def test_groups_agree_with_pytorch_and_a_graph_reads_new_offsets():
    operands, _ = grouped_operands("cuda", [64], blocks=False)
    offs, graph = int32([16, 48, 64], "cuda"), torch.cuda.CUDAGraph()
    scaled_grouped_mm(*operands, offs)
    with torch.cuda.graph(graph):
        result = scaled_grouped_mm(*operands, offs)
    offs[0] = 32
    graph.replay()
    assert torch.equal(result, torch._scaled_grouped_mm(*operands, offs, out_dtype=BF16))


def test_flashinfers_names_and_a_ragged_k(device):
    a, one = (
        torch.ones(2, 3, 20, device=device).to(torch.float8_e4m3fn),
        torch.ones(1, device=device),
    )
    result = bmm_fp8(A=a, B=a.mT, A_scale=one, B_scale=one, dtype=F32, pad_k=True)
    assert result.tolist() == [[[20] * 3] * 3] * 2
    assert (scaled_grouped_mm(a, a.mT, one, one, pad_k=True) == 20).all()
