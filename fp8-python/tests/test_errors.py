"""The library's errors come in the names that the Python functions have."""

import pytest
import torch
from exact import BF16, codes

import fp8_torch

ONE = torch.ones(())


def message_of(function, *args, **keywords):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        function(*args, **keywords)
    return str(caught.value)


def test_a_ragged_k_names_the_input_and_advises_only_what_python_has(device):
    x, w, one = codes(4, 32, device=device)[:, :24], codes(8, 32, device=device), ONE.to(device)
    assert message_of(fp8_torch.scaled_mm, x, w[:, :24].T, one, one) == (
        "scaled_mm: `input` is 4×24, but K must be a multiple of 16; pad both operands with zeros, "
        "or set `pad_k`"
    )


def test_each_op_has_its_own_names(device):
    x, w, one = codes(4, 32, device=device), codes(2, 8, 48, device=device), ONE.to(device)
    offs = torch.tensor([1, 4], dtype=torch.int32, device=device)
    sparse = fp8_torch.sparse_compress(codes(8, 64, device=device), one, prune=True)
    layer = fp8_torch.Float8Linear(16, 8, device=device)
    for start, function, args in [
        ("scaled_mm: `input` is 4×32", fp8_torch.scaled_mm, (x, w[0].T, one, one)),
        ("scaled_mm: `mat2.mT` must be", fp8_torch.scaled_mm, (x, w.mT, one, one)),
        ("list_plans: `input` is 4×32", fp8_torch.list_plans, (x, w[0].T)),
        ("weight_only_mm: `input` is", fp8_torch.weight_only_mm, (x.to(BF16), w[0].T, one)),
        ("bmm_fp8: `a` is 4×32", fp8_torch.bmm_fp8, (x, w.mT, one, one, BF16)),
        ("scaled_grouped_mm: `offs` ", fp8_torch.scaled_grouped_mm, (x, w.mT, one, one, offs[:1])),
        ("sparse_linear: `input` is 4×32", fp8_torch.sparse_linear, (x, one, sparse)),
        ("Float8Linear: `input` must have 16 columns", layer, (x.float(),)),
    ]:
        message = message_of(function, *args)
        assert message.startswith(start), message


def test_both_sides_of_an_overlap_are_renamed(device):
    x, w, one = codes(16, 16, device=device), codes(16, 16, device=device), ONE.to(device)
    message = message_of(fp8_torch.scaled_mm, x, w.T, one, one, out=x)
    assert message.startswith("scaled_mm: `out` must not overlap `input`, but")


def test_support_is_checked_without_tensors(device):
    capability, e4m3 = fp8_torch.compute_capability(device), torch.float8_e4m3fn
    assert capability is None if device.type == "cpu" else capability >= (8, 0)
    fp8_torch.check_support(1, 4096, 4096, BF16, device=device)
    fp8_torch.check_support(8, 256, 256, e4m3, weight_granularity="128x128", device=device)
    for arguments in (8, 256, 256, torch.int32), (8, 256, 256, e4m3, BF16), (-1, 16, 16, e4m3):
        message = message_of(fp8_torch.check_support, *arguments, device=device)
        assert message.startswith("check_support: "), message
