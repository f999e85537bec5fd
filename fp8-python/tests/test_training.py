"""A small Llama learns Python's reference manual, byte by byte, in bf16 and under each recipe."""

import copy
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import torch
from exact import BF16

from fp8_torch import Float8Linear, convert_to_float8_training

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"]
STEPS = 100


class Size(NamedTuple):
    hidden: int
    intermediate: int
    batch: int
    context: int
    learning_rate: float


# The CPU emulates FP8, so it trains a smaller model. Its MLP still spans two blocks of scales.
SIZES = {"cpu": Size(128, 144, 16, 16, 1.5e-3), "cuda": Size(256, 688, 32, 128, 1e-3)}


def train(model, batches, learning_rate):
    """The mean loss of the last ten steps."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, STEPS, cycle_momentum=False
    )
    losses = []
    for tokens in batches:
        with torch.autocast(tokens.device.type, BF16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses[-10:]).mean().item()


def test_each_recipe_ends_within_2_percent_of_bf16(device):
    transformers = pytest.importorskip("transformers")
    size = SIZES[device.type]
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    starts = torch.randint(len(text) - size.context, (STEPS, size.batch))
    batches = text.unfold(0, size.context, 1)[starts]

    losses = {"bf16": train(copy.deepcopy(model), batches, size.learning_rate)}
    for recipe in RECIPES:
        converted = convert_to_float8_training(copy.deepcopy(model), recipe)
        assert sum(isinstance(layer, Float8Linear) for layer in converted.modules()) == 15
        losses[recipe] = train(converted, batches, size.learning_rate)

    print(losses)
    # Guessing gives 5.5, and the bytes' frequencies alone about 3.1.
    assert losses["bf16"] < 2.8
    assert losses == pytest.approx(dict.fromkeys(losses, losses["bf16"]), rel=0.02)
    # Equal losses would mean that some recipe was not applied.
    assert len(set(losses.values())) == len(losses)
