"""Times a training step of four Llama-8B blocks with AdamW, against bf16 and torchao.

The blocks are transformers' own, in bf16, with SDPA and fused AdamW. Each block is compiled by
itself, as torchtitan does. Both sides accumulate fast in the forward pass. The peak is the most
that PyTorch has allocated during a step, with the parameters and the optimizer's state.
"""

import argparse
import gc
import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import nn

import fp8_torch
import precompile
from fp8_torch._recipe import RecipeName
from operands import BF16, normal
from options import positive
from report import Goal, goal_table, table

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
BLOCKS, SEQUENCES, LENGTH = 4, 4, 2048
TORCHAO = "torchao-tensorwise", "torchao-rowwise"
DEFAULT = "bf16", "rowwise", "rowwise-eager", "tensorwise", *TORCHAO
CANDIDATES = (
    "bf16",
    *(name + mode for name in get_args(RecipeName) for mode in ("", "-eager", "-unfused")),
    *TORCHAO,
    "torchao-rowwise_with_gw_hp",
)
# The first step's loss, which the same weights give every candidate, against bf16's.
LOSS_TOLERANCE = 0.02


@dataclass(frozen=True)
class Result:
    ms: float
    gib: float
    loss: float


def build(name: str, device: torch.device, blocks: int) -> tuple[nn.ModuleList, nn.Module]:
    """The blocks in the candidate's form, and their rotary embedding."""
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(**LLAMA_8B, attn_implementation="sdpa")
    torch.manual_seed(0)
    with device:
        layers = nn.ModuleList(llama.LlamaDecoderLayer(config, 0).to(BF16) for _ in range(blocks))
        rotary = llama.LlamaRotaryEmbedding(config)
    recipe: Any
    recipe, _, mode = name.partition("-")
    if recipe == "torchao":
        from torchao import float8

        ao_config = float8.Float8LinearConfig.from_recipe_name(mode)
        float8.convert_to_float8_training(layers, config=ao_config)
    elif recipe != "bf16":
        ours = fp8_torch.Recipe(recipe, fast_accum=True)
        fp8_torch.convert_to_float8_training(layers, ours, fuse=mode != "unfused")
    if mode != "eager":
        torch.compiler.reset()
        for layer in layers:
            layer.compile(fullgraph=True, dynamic=False)
    return layers, rotary


def stepper(name: str, device: torch.device, blocks: int) -> Callable[[], torch.Tensor]:
    layers, rotary = build(name, device, blocks)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-5, fused=True)
    x = normal(device, SEQUENCES, LENGTH, LLAMA_8B["hidden_size"]).requires_grad_()
    positions = rotary(x, torch.arange(LENGTH, device=device)[None])

    def step() -> torch.Tensor:
        y = x
        for layer in layers:
            y = layer(y, position_embeddings=positions)
        loss = nn.functional.mse_loss(y, x.detach())
        del y
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        x.grad = None
        return loss.detach()

    return step


def compile_block(name: str) -> None:
    precompile.configure_inductor()
    stepper(name, torch.device("cuda"), 1)()


def measure(step: Callable[[], torch.Tensor], rounds: int) -> Result:
    loss = step().item()
    step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for end in ends:
        step()
        end.record()
    torch.cuda.synchronize()
    ms = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(ends))
    return Result(ms, torch.cuda.max_memory_allocated() / 2**30, loss)


def summarize(results: dict[str, Result]) -> str:
    def ratio(field: str, above: list[str], below: str) -> float:
        values = [getattr(results[name], field) for name in above if name in results]
        return (
            min(values) / getattr(results[below], field)
            if values and below in results
            else math.nan
        )

    torchao = [name for name in results if name.startswith("torchao")]
    goals = [
        Goal("rowwise against compiled bf16", ratio("ms", ["bf16"], "rowwise"), 1.38),
        Goal("rowwise against torchao's best", ratio("ms", torchao, "rowwise"), 1.05),
        Goal("eager rowwise against compiled bf16", ratio("ms", ["bf16"], "rowwise-eager"), 1.25),
        *(
            Goal(
                f"{name}, peak against torchao's", ratio("gib", [name], f"torchao-{name}"), 1, True
            )
            for name in ("rowwise", "tensorwise")
        ),
    ]
    rows = [
        [name, f"{one.ms:.1f}", f"{ratio('ms', ['bf16'], name):.2f}", f"{one.gib:.2f}"]
        for name, one in results.items()
    ]
    return f"{table(['a step', 'ms', 'against bf16', 'peak GiB'], rows)}\n\n{goal_table(goals)}"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bench step", description=__doc__)
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=DEFAULT)
    parser.add_argument("--rounds", type=positive, default=10, help="default: %(default)s")
    precompile.add_options(parser)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.")
    jobs = [name for name in args.candidates if not name.endswith("-eager")]
    precompile.run(args, precompile.Peer("transformers", compile_block), jobs)
    precompile.configure_inductor()
    results: dict[str, Result] = {}
    for name in args.candidates:
        results[name] = one = measure(stepper(name, torch.device("cuda"), BLOCKS), args.rounds)
        expected = results.get("bf16", one).loss
        if not abs(one.loss / expected - 1) <= LOSS_TOLERANCE:
            raise ValueError(f"{name} has a loss of {one.loss}, but bf16 has {expected}")
        gc.collect()
        print(f"{name}: {one}", flush=True)
    print(summarize(results))
