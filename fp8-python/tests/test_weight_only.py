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


# Square scales would hide a missing transpose from every check of shapes. A single row or column of
# blocks looks like scales for each row, and a single block like a scale for the tensor.
@pytest.mark.parametrize(
    ("n", "k"), [(256, 256), (200, 320), (300, 64), (48, 400), (2, 256), (1, 256), (48, 64)]
)
@pytest.mark.parametrize("layout", [lambda s: s, lambda s: s.contiguous()])
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_block_scales_reach_the_result_and_the_gradient(device, n, k, layout, dtype):
    x, w = codes(5, k, device=device, dtype=dtype).requires_grad_(), codes(n, k, device=device)
    rows, cols = -(-n // 128), -(-k // 128)
    w_scales = 2.0 ** torch.arange(-2, rows * cols - 2, device=device).view(rows, cols)
    weight, gradient = values(w, w_scales, (128, 128)), codes(5, n, device=device, dtype=F32)

    y = weight_only_mm(x, w.T, layout(w_scales.T), out_dtype=F32)
    y.backward(gradient)

    assert torch.equal(y, (x.double() @ weight.T).float())
    torch.testing.assert_close(x.grad, (gradient.double() @ weight).to(dtype))


@pytest.mark.parametrize("scale_shape", [(3, 200), (2, 3), (200, 1)])
def test_scales_of_1x128_blocks_or_not_transposed_are_refused(device, scale_shape):
    x, w = codes(5, 320, device=device, dtype=BF16), codes(200, 320, device=device)
    with pytest.raises(ValueError, match=r"weight_only_mm: `scale_b` .*\[1, 200\].*\[3, 2\]"):
        weight_only_mm(x, w.T, scales(*scale_shape, device=device))


def test_fp8_activations_are_refused(device):
    x = codes(16, 16, device=device)
    with pytest.raises(ValueError, match=r"weight_only_mm: .*E4M3"):
        weight_only_mm(x, x.T, torch.ones((), device=device), out_dtype=BF16)
