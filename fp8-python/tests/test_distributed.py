"""The layer under data and tensor parallelism. Each `check_` function runs on every rank."""

import copy
import functools
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from exact import BF16, F32
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_torch import (
    Float8Experts,
    Float8GatedMLP,
    Float8Linear,
    RmsNorm,
    convert_to_float8_training,
    keep_weight_codes,
)

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"]
MIXED = MixedPrecisionPolicy(BF16, F32)


@functools.cache
def line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_same_codes(got, expected):
    """Only the order of sums differs. A change of scales would cost 1e-2 or more."""
    for a, b in zip(got, expected, strict=True):
        assert (whole(a) - b).norm() <= (3e-4 if b.is_cuda else 1e-6) * b.norm()


def uneven(*shape, device):
    """Values whose amax differs widely between any two shards."""
    x = torch.randn(shape, device=device)
    for axis, size in enumerate(shape):
        x = (
            x
            * torch.linspace(1, 0.01, size, device=device).view(-1, *[1] * (len(shape) - axis - 1))
            ** 3
        )
    return x


def step(layer, x, gradient, forward=None):
    x = x.detach().requires_grad_()
    y = (forward or layer)(x)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), gradient)


def compare_sharded(mesh, style, recipe, tokens, n, k, placement, wrap=lambda layer: layer):
    device = mesh.device_type
    plain = Float8Linear(k, n, device=device, recipe=recipe)
    plain.weight.data = uneven(n, k, device=device)
    x, gradient = uneven(*tokens, k, device=device), uneven(*tokens, n, device=device)
    layer = copy.deepcopy(plain)
    parallelize_module(layer, mesh, style) if style else distribute_module(layer, mesh)
    forward = wrap(layer)
    got = step(
        layer, distribute_tensor(x, mesh, [placement]), gradient, lambda x: forward(x).full_tensor()
    )
    assert_same_codes(got, step(plain, x, gradient))


def column(**layouts):
    return ColwiseParallel(use_local_output=False, **layouts)


def row(**layouts):
    return RowwiseParallel(use_local_output=False, **layouts)


def check_column_row_and_sequence_parallelism(device):
    for recipe in RECIPES:
        for style, placement in [
            (column(), Replicate()),
            (column(input_layouts=Shard(1)), Shard(1)),
            (row(), Shard(2)),
            (row(output_layouts=Shard(1)), Shard(2)),
            (None, Shard(1)),
        ]:
            compare_sharded(line(device), style, recipe, (2, 256), 256, 256, placement)


def check_uneven_and_empty_shards(device):
    for recipe in RECIPES[:3]:
        for size in 37, 1:
            compare_sharded(line(device), column(), recipe, (5,), size, 20, Replicate())
            compare_sharded(line(device), row(), recipe, (5,), 20, size, Shard(1))
            compare_sharded(line(device), None, recipe, (size,), 20, 24, Shard(0))


def check_what_is_refused_on_every_rank(device):
    with pytest.raises(ValueError, match="in shards of 96 along axis 0, but the blockwise"):
        compare_sharded(line(device), column(), "blockwise", (4,), 191, 128, Replicate())
    layer = distribute_module(Float8Linear(4, 4, device=device), line(device))
    with pytest.raises(TypeError, match="`input` must be a DTensor"):
        layer(torch.ones(4, device=device))
    model = nn.Sequential(nn.Linear(4, 4, device=device))
    fully_shard(model[0], mesh=line(device))
    with pytest.warns(UserWarning, match="'0': `fully_shard` has changed its class"):
        convert_to_float8_training(model)


def check_compiled_and_kept_tensor_parallelism(device):
    def compiled(layer):
        return torch.compile(layer, fullgraph=True, backend="aot_eager")

    compare_sharded(line(device), row(), "rowwise", (32,), 32, 64, Shard(1), compiled)
    with keep_weight_codes():
        compare_sharded(line(device), column(), "tensorwise", (32,), 32, 64, Replicate())


class Model(nn.Module):
    """Two ranks cut a 128-block of `first`, share `mlp` evenly, and leave one none of `last`."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(24, 201), nn.Linear(201, 1)
        self.mlp = Float8GatedMLP(201, 256)

    def forward(self, x):
        return self.last(self.mlp(RmsNorm(self.first(x))))


def sharded(device, recipe, in_fp8, mesh, tensor_mesh=None):
    torch.manual_seed(0)
    model = convert_to_float8_training(Model().to(device), recipe, fp8_all_gather=in_fp8)
    if tensor_mesh:
        plan = {
            "gate_proj": ColwiseParallel(),
            "up_proj": ColwiseParallel(),
            "down_proj": RowwiseParallel(),
        }
        parallelize_module(model.mlp, tensor_mesh, plan)
    if mesh:
        for module in model.first, model.mlp, model:
            fully_shard(module, mesh=mesh, mp_policy=MIXED)
    return model, torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def train(model, optimizer, rank, steps=2):
    """The losses, and then the parameters."""
    losses, device = [], next(model.parameters()).device
    for index in range(steps):
        generator = torch.Generator().manual_seed(10 * index + rank)
        loss = model(torch.randn(16, 24, generator=generator).to(device)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses, [whole(tensor).clone() for tensor in model.state_dict().values()]


def mean_gradients(model, batches):
    per_batch = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for x in batches]
    return [torch.stack(gradients).float().mean(0) for gradients in zip(*per_batch, strict=True)]


def check_data_parallel_ranks_average_their_gradients(device):
    model, _ = sharded(device, "rowwise", False, None)
    batches = torch.randn(dist.get_world_size(), 10, 24, device=device)
    replicated = DistributedDataParallel(copy.deepcopy(model))
    replicated(batches[dist.get_rank()]).square().sum().backward()
    gradients = [parameter.grad for parameter in replicated.parameters()]
    torch.testing.assert_close(gradients, mean_gradients(model, batches))

    shards, _ = sharded(device, "rowwise", False, line(device))
    shards(batches[dist.get_rank()]).square().sum().backward()
    gradients = [whole(parameter.grad) for parameter in shards.parameters()]
    torch.testing.assert_close(gradients, mean_gradients(model.to(BF16), batches.to(BF16)))


def check_the_fp8_all_gather_gives_the_same_bits(device):
    for recipe in "tensorwise", "blockwise":
        runs = [sharded(device, recipe, in_fp8, line(device)) for in_fp8 in (False, True)]
        assert_same(*(train(*run, dist.get_rank()) for run in runs))
        with keep_weight_codes():
            assert_same(*(train(*run, dist.get_rank()) for run in runs))
        # Neither an optimizer nor a load makes these writes.
        x = torch.ones(4, 24, device=device)
        for model, _ in runs:
            model(x).sum().backward()
            for value in model.state_dict().values():
                value.mul_(3)
        assert_same(*(model(x) for model, _ in runs))


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank gives to all-gathers, and its all-reduces."""

    gathered = reductions = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "allgather" in op.name():
            self.gathered += args[1].nbytes
        self.reductions += "all_reduce" in op.name() or "allreduce" in op.name()
        return op(*args, **kwargs or {})


def check_the_fp8_all_gather_moves_half_the_bytes(device):
    for recipe in "tensorwise", "blockwise":
        counts = []
        for in_fp8 in False, True:
            model = nn.Sequential(*(nn.Linear(256, 256, False, device) for _ in range(3)))
            convert_to_float8_training(model, recipe, fp8_all_gather=in_fp8)
            for module in *model, model:
                fully_shard(module, mesh=line(device), mp_policy=MIXED)
            with Traffic() as traffic:
                for _ in range(2):
                    model(torch.ones(4, 256, device=device)).sum().backward()
            counts.append((traffic.gathered, traffic.reductions))
        # In each of two steps, three layers gather half of a weight for each of two passes.
        values = 2 * 3 * 128 * 256 * 2
        assert counts == [(2 * values, 0), (values, 2)]


def check_a_nan_on_one_rank_reaches_the_loss_scaler(device):
    for where in "weight", "input":
        model, optimizer = sharded(device, "tensorwise", True, line(device))
        x, scaler = torch.ones(4, 24, device=device), torch.amp.GradScaler(device, 4.0)
        if dist.get_rank() == 1:
            (x if where == "input" else model.state_dict()["first.weight"].to_local())[0, 0] = (
                torch.nan
            )
        scaler.scale(model(x).float().sum()).backward()
        with mock.patch.object(optimizer, "_step_supports_amp_scaling", False):
            scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2

    layer = parallelize_module(Float8Linear(16, 32, device=device), line(device), ColwiseParallel())
    y = layer(torch.ones(4, 16, device=device))
    y.backward(torch.full_like(y, torch.nan if dist.get_rank() == 1 else 1))
    assert layer.weight.grad.to_local().isnan().all()


def check_a_mesh_of_fsdp_and_tensor_parallelism(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
    rank = mesh["data"].get_local_rank()
    for recipe in RECIPES:
        for style in (
            ColwiseParallel(output_layouts=Replicate()),
            RowwiseParallel(input_layouts=Replicate()),
        ):
            plain = Float8Linear(256, 256, device=device, recipe=recipe)
            plain.weight.data = uneven(256, 256, device=device)
            x, gradient = uneven(2, 2, 32, 256, device=device)
            layer = copy.deepcopy(plain)
            fully_shard(parallelize_module(layer, mesh["tensor"], style), mesh=mesh["data"])
            own = x[rank].requires_grad_()
            y = layer(own)
            y.backward(gradient[rank])
            steps = [step(plain, *pair) for pair in zip(x, gradient, strict=True)]
            means = [(a + b) / 2 for a, b in zip(*steps, strict=True)]
            got = y, own.grad, layer.weight.grad, layer.bias.grad
            assert_same_codes(got, (*steps[rank][:2], *means[2:]))
    for recipe in "tensorwise", "blockwise":
        runs = [sharded(device, recipe, on, mesh["data"], mesh["tensor"]) for on in (False, True)]
        assert_same(*(train(*run, rank) for run in runs))


@functools.cache
def own_folder():
    """It is deleted when the process ends."""
    return tempfile.TemporaryDirectory()


def shared_folder():
    """A path that does not exist yet, and is the same on every rank."""
    path = [Path(tempfile.mkdtemp(dir=own_folder().name)) / "checkpoint"]
    dist.broadcast_object_list(path)
    return path[0]


def check_a_checkpoint_is_plain_and_resumes_on_other_ranks(device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicas", "shards"))
    folder = shared_folder()
    # Every rank has the same batch, so the number of ranks changes no gradient.
    first = sharded(device, "blockwise", True, line(device))
    train(*first, rank=0)
    saved = dict(zip(("model", "optimizer"), get_state_dict(*first), strict=True))
    assert {type(value.to_local()) for value in saved["model"].values()} == {torch.Tensor}
    dcp.save(saved, checkpoint_id=folder)
    expected = train(*first, rank=0)
    for in_fp8 in True, False:
        second = sharded(device, "blockwise", in_fp8, mesh["shards"])
        state = dict(zip(("model", "optimizer"), get_state_dict(*second), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            *second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torch.testing.assert_close(train(*second, rank=0), expected)


def example(name):
    return runpy.run_path(str(Path(__file__).parent / "examples" / name))


def check_the_example_trains_and_resumes_on_another_mesh(device):
    script, folder, losses = example("train_parallel.py"), shared_folder(), []
    options = f"--hidden 64 --layers 1 --context 16 --steps 5 --checkpoint {folder}".split()
    for tensor_parallel in "2", "1":
        losses += script["train"](
            script["parse"]([*options, "--tensor-parallel", tensor_parallel]), device
        )
    # Guessing gives 5.5, which a run that started afresh would begin with.
    assert losses[0] > 5.4 > losses[5] > losses[-1]


def check_the_example_of_expert_parallelism(device):
    script = example("train_experts.py")
    layer = script["ParallelExperts"](3, 32, 48).to(device)
    stacks = [
        DTensor.from_local(stack.detach(), line(device), [Shard(0)]).full_tensor()
        for stack in layer.experts.parameters()
    ]
    experts = Float8Experts(len(stacks[0]), 32, 48, device)
    experts.load_state_dict(dict(zip(layer.experts.state_dict(), stacks, strict=True)))

    def on_one_rank(x):
        weights, choices = layer.router(x).softmax(-1).topk(2)
        return experts(x, choices, weights)

    x, gradient = torch.randn(2, 20, 32, device=device)
    got = step(layer.router, x, gradient, layer)
    torch.testing.assert_close(got, step(layer.router, x, gradient, on_one_rank))
    losses = script["train"](device, steps=20, hidden=16)
    assert losses[-1] < 0.9 * losses[0]


ON_ONE = [
    check_data_parallel_ranks_average_their_gradients,
    check_the_fp8_all_gather_gives_the_same_bits,
]
ON_TWO = [
    check_column_row_and_sequence_parallelism,
    check_uneven_and_empty_shards,
    check_what_is_refused_on_every_rank,
    *ON_ONE,
    check_the_fp8_all_gather_moves_half_the_bytes,
    check_a_nan_on_one_rank_reaches_the_loss_scaler,
    check_compiled_and_kept_tensor_parallelism,
]
ON_FOUR = [
    check_a_mesh_of_fsdp_and_tensor_parallelism,
    check_a_checkpoint_is_plain_and_resumes_on_other_ranks,
]
EXAMPLES = [
    check_the_example_of_expert_parallelism,
    check_the_example_trains_and_resumes_on_another_mesh,
]
# NCCL refuses two processes on one GPU, so those use gloo.
GROUPS = {
    "two-cpu": (2, "cpu", ON_TWO + EXAMPLES, "gloo"),
    "four-cpu": (4, "cpu", ON_FOUR, "gloo"),
    "two-gpu": (2, "cuda", ON_TWO, "gloo"),
    "one-gpu": (1, "cuda", ON_ONE, "nccl"),
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    @functools.cache
    def of_group(group):
        count, device, cases, backend = GROUPS[group]
        return ranks.run(count, device, cases, tmp_path_factory.mktemp(group), backend)

    return of_group


@pytest.mark.parametrize(
    ("group", "case"),
    [
        pytest.param(group, case.__name__, marks=[pytest.mark.gpu] * (device == "cuda"))
        for group, (_, device, cases, _) in GROUPS.items()
        for case in cases
    ],
)
def test_on_every_rank(faults, group, case):
    assert not faults(group)[case], faults(group)[case][0]
