import pytest
import torch
from exact import BF16, F32, codes, scales, values

from fp8_torch import weight_only_mm


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("scale_shape", [(), (1, 48)])
@pytest.mark.parametrize("bias_shape", [(48,), (1, 48)])
def test_the_result_and_the_gradients_are_those_of_the_decoded_weight(
    device, dtype, scale_shape, bias_shape
):
    x = codes(2, 5, 64, device=device, dtype=dtype).requires_grad_()
    bias = codes(48, device=device, dtype=F32).view(bias_shape).requires_grad_()
    w, w_scales = codes(48, 64, device=device).T, scales(*scale_shape, device=device)
    gradient = codes(2, 5, 48, device=device, dtype=dtype)

    y = weight_only_mm(x, w, w_scales, bias)
    expected = (x.double() @ values(w, w_scales) + bias).to(dtype)

    assert torch.equal(y, expected)
    ours, theirs = (torch.autograd.grad(out, (x, bias), gradient) for out in (y, expected))
    torch.testing.assert_close(ours, theirs)


def test_fp8_activations_are_refused(device):
    x = codes(16, 16, device=device)
    with pytest.raises(ValueError, match=r"weight_only_mm: .*E4M3"):
        weight_only_mm(x, x.T, torch.ones((), device=device), out_dtype=BF16)
