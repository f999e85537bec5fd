"""The layer under data parallelism: two gloo ranks on the CPU, and one NCCL rank on a GPU."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from exact import BF16
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fp8_torch import convert_to_float8_training


@pytest.fixture(autouse=True)
def _stay_on_this_machine(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")


def mean_gradients(model, batches):
    per_batch = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for x in batches]
    return [torch.stack(gradients).float().mean(0) for gradients in zip(*per_batch, strict=True)]


def check_wrappers(rank, ranks, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 33), nn.GELU(), nn.Linear(33, 8, bias=False)).to(device)
    convert_to_float8_training(model, "rowwise")
    batches = torch.randn(ranks, 10, 24, device=device)

    replicated = DistributedDataParallel(copy.deepcopy(model))
    replicated(batches[rank]).square().sum().backward()
    gradients = [parameter.grad for parameter in replicated.parameters()]
    torch.testing.assert_close(gradients, mean_gradients(model, batches))

    sharded, mesh = copy.deepcopy(model), init_device_mesh(device, (ranks,))
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    sharded(batches[rank]).square().sum().backward()
    gradients = [parameter.grad.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(gradients, mean_gradients(model.to(BF16), batches.to(BF16)))


def run_rank(rank, ranks, device, path):
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(path, ranks),
        rank=rank,
        world_size=ranks,
        timeout=datetime.timedelta(seconds=60),
    )
    try:
        check_wrappers(rank, ranks, device)
    finally:
        dist.destroy_process_group()


def test_two_ranks_on_the_cpu_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run_rank, (2, "cpu", str(tmp_path / "store")), nprocs=2)


@pytest.mark.gpu
def test_one_rank_on_a_gpu_keeps_its_gradients(tmp_path):
    torch.cuda.set_device(0)
    run_rank(0, 1, "cuda", str(tmp_path / "store"))
