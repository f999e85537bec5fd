import dataclasses

import pytest
import torch
from exact import E4M3, codes, scales

import fp8_torch


def test_pruning_keeps_what_topk_does(device):
    x, scores = torch.randn(2, 7, 40, device=device)
    for ranks, given in ((x.abs(), None), (scores, scores)):
        kept = ranks.view(-1, 4).topk(2).indices
        mask = torch.zeros_like(x).view(-1, 4).scatter_(1, kept, 1).view_as(x)
        assert torch.equal(fp8_torch.sparse_prune(x, given), x * mask)


@pytest.mark.parametrize("fast", [False, True])
def test_a_linear_layer_is_exact_on_small_codes(device, fast):
    x, w = codes(2, 5, 160, device=device), codes(70, 160, device=device)
    x_scales, w_scales = scales(2, 5, 1, device=device), scales(70, 1, device=device)
    bias = torch.arange(70.0, device=device)
    pruned = fp8_torch.sparse_prune(w)
    weight = fp8_torch.sparse_compress(pruned, w_scales)

    y = fp8_torch.sparse_linear(x, x_scales, weight, bias, torch.float32, fast)

    assert torch.equal(y, x.float() @ pruned.float().T * x_scales * w_scales.T + bias)
    assert torch.equal(fp8_torch.sparse_decompress(weight).float(), pruned.float())
    assert torch.equal(fp8_torch.sparse_compress(w, w_scales, prune=True).packed, weight.packed)
    assert bool(fp8_torch.list_sparse_plans(x, weight)) == (device.type == "cuda")


def test_bad_input_is_named(device):
    w, one = torch.zeros(4, 64, device=device), torch.ones((), device=device)
    w[2, 9:12] = 1
    codes = w.to(E4M3)
    with pytest.raises(ValueError, match="row 2, columns 8 to 11"):
        fp8_torch.sparse_compress(codes, one)
    with pytest.raises(ValueError, match="multiple of 32"):
        fp8_torch.sparse_compress(codes[:, :48], one)
    with pytest.raises(ValueError, match=r"`scales`.*\[4, 1\]"):
        fp8_torch.sparse_compress(codes, scales(3, 1, device=device))

    weight = fp8_torch.sparse_compress(codes, one, prune=True)
    short = dataclasses.replace(weight, packed=weight.packed[:-16])
    with pytest.raises(ValueError, match=r"5104 bytes.*4×64.*5120"):
        fp8_torch.sparse_linear(codes, one, short)
    with pytest.raises(TypeError, match="sparse_compress"):
        fp8_torch.sparse_linear(codes, one, codes)


@pytest.mark.gpu
def test_a_graph_prunes_and_multiplies_but_cannot_check():
    x, w = codes(8, 128, device="cuda"), codes(64, 128, device="cuda")
    one = torch.ones((), device="cuda")
    fp8_torch.warm_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="capture"):
            fp8_torch.sparse_compress(w, one)
        weight = fp8_torch.sparse_compress(w, one, prune=True)
        y = fp8_torch.sparse_linear(x, one, weight, out_dtype=torch.float32)
    w.copy_(codes(64, 128, device="cuda"))
    graph.replay()
    assert torch.equal(y, x.float() @ fp8_torch.sparse_prune(w).float().T)
