"""A small Llama learns Python's reference manual, byte by byte, in bf16 and under each recipe."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from exact import BF16

from fp8_torch import Float8Linear, convert_to_float8_training

STEPS, BATCH, CONTEXT = 100, 32, 128


def train(model, batches):
    """The mean loss of the last ten steps."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, STEPS, cycle_momentum=False)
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


def final_losses(device, recipes):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    batches = text.unfold(0, CONTEXT, 1)[torch.randint(len(text) - CONTEXT, (STEPS, BATCH))]

    losses = {"bf16": train(copy.deepcopy(model), batches)}
    for recipe in recipes:
        converted = convert_to_float8_training(copy.deepcopy(model), recipe)
        assert sum(isinstance(layer, Float8Linear) for layer in converted.modules()) == 15
        losses[recipe] = train(converted, batches)
    return losses


@pytest.mark.gpu
def test_each_recipe_ends_within_2_percent_of_bf16():
    losses = final_losses("cuda", ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise"])
    print(losses)
    # Guessing gives 5.5, and the bytes' frequencies alone about 3.1.
    assert losses["bf16"] < 2.8
    assert losses == pytest.approx(dict.fromkeys(losses, losses["bf16"]), rel=0.02)
