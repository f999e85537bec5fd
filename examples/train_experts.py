"""Trains a mixture of experts in FP8, with the experts spread over the ranks.

    torchrun --nproc-per-node 2 examples/train_experts.py

Each rank routes its own tokens, PyTorch's all-to-all carries them to the ranks that hold their
experts, and a second one brings the results back. It runs on GPUs or on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

import fp8_torch


class ParallelExperts(nn.Module):
    """Rank r holds `per_rank` experts, from expert `r * per_rank` on. All have the same router."""

    def __init__(self, per_rank: int, hidden: int, intermediate: int, chosen: int = 2) -> None:
        super().__init__()
        self.per_rank, self.chosen = per_rank, chosen
        self.router = nn.Linear(hidden, per_rank * dist.get_world_size(), bias=False)
        torch.manual_seed(1 + dist.get_rank())
        self.experts = fp8_torch.Float8Experts(per_rank, hidden, intermediate, recipe="rowwise")

    def forward(self, tokens: Tensor) -> Tensor:
        weights, choices = self.router(tokens).softmax(-1).topk(self.chosen)
        # Sorted by expert, the rows are also sorted by rank.
        routing = fp8_torch.route(choices, self.router.out_features)
        sent = routing.offs.diff(prepend=routing.offs.new_zeros(1))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        # The all-to-all needs its sizes on the host. Nothing else here synchronizes.
        sends, receives = torch.stack([sent, received]).view(2, -1, self.per_rank).sum(2).tolist()
        rows = exchange(routing.dispatch(tokens), receives, sends)

        # The rows arrive sorted by sender, and then by expert.
        ids = torch.arange(len(received), device=tokens.device) % self.per_rank
        ids = ids.repeat_interleave(received, output_size=len(rows))[:, None]
        results = self.experts(rows, ids, rows.new_ones(ids.shape))
        return routing.combine(exchange(results, sends, receives), weights)


def exchange(rows: Tensor, receives: list[int], sends: list[int]) -> Tensor:
    arrived: Tensor = wait_tensor(
        all_to_all_single_autograd(rows, receives, sends, dist.group.WORLD)
    )
    return arrived


def train(device: str, steps: int = 50, hidden: int = 128) -> list[float]:
    """Learns to reverse each token. It returns this rank's loss at each step."""
    torch.manual_seed(0)
    layer = ParallelExperts(4, hidden, 2 * hidden).to(device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    losses = []
    for step in range(steps):
        tokens = torch.randn(256, hidden, device=device)
        loss = nn.functional.mse_loss(layer(tokens), tokens.flip(-1))
        (loss / dist.get_world_size()).backward()
        # An expert's gradient already has the tokens of every rank, and the router's does not.
        dist.all_reduce(layer.router.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {losses[-1]:.3f}", flush=True)
    return losses


if __name__ == "__main__":
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    train("cuda" if has_gpu else "cpu")
    dist.destroy_process_group()
