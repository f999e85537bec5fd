"""Trains a small Llama in FP8 with FSDP2 and tensor parallelism, on GPUs or on the CPU.

    torchrun --nproc-per-node 4 examples/train_parallel.py --tensor-parallel 2 --checkpoint run

Run it again, on any number of ranks, and it resumes from that folder. It learns the bytes of the
Python Language Reference, which comes with Python (copyright Python Software Foundation, under the
PSF License Agreement).
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import fp8_torch

MICRO_BATCHES = 2


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--recipe", default="tensorwise", choices=["tensorwise", "rowwise", "blockwise"])
    add("--tensor-parallel", type=int, default=1, help="the ranks that share each layer")
    add("--hidden", type=int, default=256, help="the model's width, in heads of 32")
    add("--layers", type=int, default=2)
    add("--context", type=int, default=128)
    add("--steps", type=int, default=20)
    add("--checkpoint", type=Path, help="a folder to resume from, and to save to at the end")
    return parser.parse_args(argv)


def build(args: argparse.Namespace, mesh: DeviceMesh) -> torch.nn.Module:
    """The order matters: convert, then split each layer, then shard."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=args.hidden,
        intermediate_size=3 * args.hidden,
        num_hidden_layers=args.layers,
        num_attention_heads=args.hidden // 32,
        use_cache=False,
    )
    model: torch.nn.Module = LlamaForCausalLM(config).to(mesh.device_type)
    fp8_torch.convert_to_float8_training(
        model,
        args.recipe,
        lambda layer, name: name != "lm_head",
        fuse=True,
        fp8_all_gather=args.recipe != "rowwise",
    )
    plan = {
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        **{name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")},
    }
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.get_submodule("model.layers").children():
        if args.tensor_parallel > 1:
            parallelize_module(block, mesh["tensor"], plan)
        fully_shard(block, mesh=mesh["data"], mp_policy=policy)
    fully_shard(model, mesh=mesh["data"], mp_policy=policy)
    return model


def train(args: argparse.Namespace, device: str) -> list[float]:
    """This rank's loss at each step."""
    replicas, remainder = divmod(dist.get_world_size(), args.tensor_parallel)
    if remainder:
        raise SystemExit(f"--tensor-parallel must divide the {dist.get_world_size()} ranks")
    shape = replicas, args.tensor_parallel
    mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
    model = build(args, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": torch.tensor(0)}
    if args.checkpoint and args.checkpoint.exists():
        dcp.load(state, checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, args.context, 1)
    first, losses = int(state["step"]), []
    for step in range(first, first + args.steps):
        # The ranks that share a layer must read the same tokens.
        generator = torch.Generator().manual_seed(step * replicas + mesh["data"].get_local_rank())
        batches = windows[torch.randint(len(windows), (MICRO_BATCHES, 4), generator=generator)]
        with fp8_torch.keep_weight_codes():
            for tokens in batches.to(device):
                loss = model(tokens, labels=tokens).loss
                (loss / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.3f}", flush=True)

    if args.checkpoint:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": torch.tensor(first + args.steps)}
        dcp.save(state, checkpoint_id=args.checkpoint)
    return losses


if __name__ == "__main__":
    arguments, has_gpu = parse(), torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    train(arguments, "cuda" if has_gpu else "cpu")
    dist.destroy_process_group()
