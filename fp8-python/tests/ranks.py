"""Runs cases on several processes, which meet through a file and talk over loopback only."""

import datetime
import functools
import json
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


def stage_on_the_host():
    """Over gloo, DTensor's all-gather and reduce-scatter take only tensors of the CPU."""
    library, ops = torch.library.Library("_c10d_functional", "IMPL"), torch.ops._c10d_functional

    def staged(op, x, *args):
        return ops.wait_tensor(op(x.cpu(), *args)).to(x.device)

    for name in "all_gather_into_tensor", "reduce_scatter_tensor":
        library.impl(name, functools.partial(staged, getattr(ops, name)), "CUDA")
    return library


def run_rank(rank, ranks, device, backend, cases, folder):
    """Stops at the first failure, after which the ranks' collectives may be out of step."""
    if device == "cuda":
        torch.cuda.set_device(0)
    if (device, backend) == ("cuda", "gloo"):
        # Under the plain name, a mesh of GPUs would choose NCCL by itself.
        backend, _registered = "cpu:gloo,cuda:gloo", stage_on_the_host()
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(f"{folder}/store", ranks), datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    outcomes = {}
    for case in cases:
        torch.manual_seed(0)
        try:
            case(device)
        except Exception:
            outcomes[case.__name__] = traceback.format_exc()
            raise
        else:
            outcomes[case.__name__] = None
        finally:
            (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.all_reduce(torch.zeros(1, device=device))
    dist.destroy_process_group()


def run(ranks, device, cases, folder, backend="gloo"):
    """For each case that ran, what went wrong on any rank. Starting a process is the slow part."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    crash = None
    with mock.patch.dict(os.environ, LOOPBACK | hidden):
        try:
            torch.multiprocessing.spawn(run_rank, (ranks, device, backend, cases, folder), ranks)
        except ProcessException as error:
            crash = str(error)
    reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    missing = f"it did not finish on every rank: {crash}"
    return {
        case.__name__: [
            fault
            for report in reports + [{}] * (ranks - len(reports))
            if (fault := report.get(case.__name__, missing))
        ]
        for case in cases
    }
