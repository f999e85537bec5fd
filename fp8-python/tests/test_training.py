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


def model_and_batches(device, steps):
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
    starts = torch.randint(len(text) - size.context, (steps, size.batch))
    return model, text.unfold(0, size.context, 1)[starts]


def test_each_recipe_ends_within_2_percent_of_bf16(device):
    size, (model, batches) = SIZES[device.type], model_and_batches(device, STEPS)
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


def train_in_a_graph(model, batches, peak_rate):
    """The mean loss of the last fifty steps. Without a graph, the host would be the limit."""
    tokens, rate = batches[0].clone(), torch.zeros((), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=True)
    positions = model.model.rotary_emb(rate, torch.arange(tokens.shape[1], device="cuda")[None])

    def step():
        # The model's own `forward` looks at its positions on the host, to choose a mask.
        with torch.autocast("cuda", BF16, cache_enabled=False):
            x = model.model.embed_tokens(tokens)
            for layer in model.model.layers:
                x = layer(x, position_embeddings=positions)
            logits = model.lm_head(model.model.norm(x))[:, :-1]
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    graph, losses = torch.cuda.CUDAGraph(), []
    step()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()
    for index, batch in enumerate(batches):
        tokens.copy_(batch)
        rate.fill_(peak_rate * min((index + 1) / 50, 1 - index / len(batches)))
        graph.replay()
        losses.append(loss.clone())
    return torch.stack(losses[-50:]).mean().item()


def fused_losses():
    """Trains a new model in bf16, and a copy of it under each recipe."""
    model, batches = model_and_batches(torch.device("cuda"), 500)
    models = {"bf16": model}
    for recipe in RECIPES:
        models[recipe] = convert_to_float8_training(
            copy.deepcopy(model), recipe, lambda _, name: name != "lm_head", fuse=True
        )
    rate = SIZES["cuda"].learning_rate
    return {name: train_in_a_graph(one, batches, rate) for name, one in models.items()}


@pytest.mark.gpu
def test_with_the_fusions_each_recipe_ends_500_steps_within_1_percent_of_bf16():
    # One model's distance from bf16 varies by half a percent with the seed.
    with torch.cuda.stream(torch.cuda.Stream()):
        runs = [fused_losses() for _ in range(3)]
    losses = {name: sum(run[name] for run in runs) / len(runs) for name in runs[0]}

    print(losses)
    assert losses["bf16"] < 2
    assert losses == pytest.approx(dict.fromkeys(losses, losses["bf16"]), rel=0.01)
    assert len(set(losses.values())) == len(losses)
