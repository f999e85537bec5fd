"""The `device` fixture runs a test on the CPU and on the GPU. `gpu` marks what needs one."""

import pytest
import torch

import fp8_torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "hopper: on a GPU, needs a Hopper that emulates no other")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    needs_hopper = item.get_closest_marker("gpu") and item.get_closest_marker("hopper")
    if needs_hopper and fp8_torch.compute_capability() != (9, 0):
        pytest.skip("the GPU is no Hopper")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
