import pytest
import torch
from exact import BF16, F32, codes, scales

from fp8_torch import combine_rows


def test_rows_are_weighted_and_a_dropped_one_adds_nothing(device):
    rows, weights = codes(6, 40, device=device, dtype=BF16), scales(3, 2, device=device)
    indices = torch.tensor([[0, 5], [2, -1], [4, 4]], dtype=torch.int32, device=device)
    expected = (rows[indices] * (weights * (indices >= 0))[..., None]).sum(1)
    assert torch.equal(combine_rows(rows, indices, weights), expected.to(BF16))

    residual = torch.ones(3, 40, device=device, dtype=F32)
    assert torch.equal(combine_rows(rows, indices, weights, out=residual, add=True), expected + 1)
    with pytest.raises(ValueError, match="`add` needs an `out`"):
        combine_rows(rows, indices, weights, add=True)
