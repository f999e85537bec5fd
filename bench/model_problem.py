"""transformers' Llama with random weights: its candidates, one step of it, and its checkpoints."""

import copy
import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import fp8_torch

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class Phase(NamedTuple):
    batch: int
    tokens: int
    """The new ones of each sequence."""
    context: int
    """The length of the cache, which they fill."""

    def __str__(self) -> str:
        return f"decode-{self.batch}" if self.tokens == 1 else f"prefill-{self.tokens}"

    @property
    def kind(self) -> str:
        return str(self)


def llama(device: torch.device, **sizes: int) -> Any:
    """As in a trained model, no one layer dominates the residual stream. Otherwise random weights
    would magnify any rounding, and results could not be checked."""
    config = transformers.LlamaConfig(**(LLAMA_8B | sizes))
    config.initializer_range = config.hidden_size**-0.5
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.requires_grad_(False).get_input_embeddings().weight.normal_()
    for layer in model.model.layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight.mul_(0.25)
    return model.eval()


def _torchao(model: Any) -> None:
    ao = importlib.import_module("torchao.quantization")
    # Its recommended settings of Inductor are global, and would reach the other candidates.
    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), set_inductor_config=False
    )
    ao.quantize_(model.model, config)


CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "fp8": fp8_torch.quantize_,
    "fp8_unfused": lambda model: fp8_torch.quantize_(model, fuse=False),
    "torchao": _torchao,
}
"""Each has row scales and activations per token, and leaves the head in bf16."""


def convert(model: Any, name: str) -> Any:
    if name == "bf16":
        return model
    # Each conversion replaces a module's weight, so the copy can start with the same memory.
    shared = {id(it): nn.Parameter(it.data, requires_grad=False) for it in model.parameters()}
    converted = copy.deepcopy(model, shared)
    CONVERSIONS[name](converted)
    return converted


def _run_layer(layer: nn.Module, hidden: Tensor, **inputs: Any) -> Any:
    return layer(hidden, **inputs)


class Step:
    """From tokens to the last logits, over a static cache, with nothing that waits for the GPU.

    One decoder layer is compiled, and serves for all. For that, each has a cache of its own, and
    the number 0 in it.
    """

    def __init__(self, config: Any, phase: Phase, device: torch.device) -> None:
        batch, tokens, context = phase
        self.start = context - tokens
        self.tokens = torch.randint(config.vocab_size, (batch, tokens), device=device)
        self.positions = torch.arange(self.start, context, device=device)[None]
        # As `generate` has it: a mask for each step of decoding, and none for the prefill.
        mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=device)
        self.mask = mask if tokens == 1 else None
        single = copy.deepcopy(config)
        single.num_hidden_layers = 1
        shape = (batch, config.num_key_value_heads, context, config.head_dim)
        self.caches = [_cache(single, shape, device) for _ in range(config.num_hidden_layers)]
        self.compiled = torch.compile(_run_layer, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def __call__(self, model: Any, compiled: bool = True) -> Tensor:
        body, run = model.model, self.compiled if compiled else _run_layer
        lengths = [cache.layers[0].cumulative_length for cache in self.caches]
        torch._foreach_zero_(lengths)
        torch._foreach_add_(lengths, self.start)
        hidden = body.embed_tokens(self.tokens)
        inputs = {
            "attention_mask": self.mask,
            "position_embeddings": body.rotary_emb(hidden, self.positions),
        }
        # transformers has renamed this argument.
        key = (
            "cache" if "cache" in inspect.signature(body.forward).parameters else "past_key_values"
        )
        for number, (layer, cache) in enumerate(zip(body.layers, self.caches, strict=True)):
            layer.self_attn.layer_idx = 0
            hidden = run(layer, hidden, **inputs, **{key: cache})
            layer.self_attn.layer_idx = number
        logits: Tensor = model.lm_head(body.norm(hidden[:, -1]))
        return logits


def _cache(config: Any, shape: tuple[int, ...], device: torch.device) -> Any:
    cache = transformers.StaticCache(config, max_cache_len=shape[2])
    keys, values = torch.randn(2, *shape, dtype=torch.bfloat16, device=device)
    (layer,) = cache.layers
    layer.lazy_initialization(keys, values)
    # New tensors lack the mark of a static address, which would compile each layer apart.
    layer.keys, layer.values = keys.clone(), values.clone()
    layer.cumulative_length = layer.cumulative_length.clone()
    return cache


def write_checkpoint(folder: Path, device: torch.device, in_fp8: bool) -> None:
    """Every layer is a copy of the first, so that the whole model is never in memory."""
    model = llama(device, num_hidden_layers=1)
    if in_fp8:
        fp8_torch.quantize_(model)
    model.config.num_hidden_layers = count = LLAMA_8B["num_hidden_layers"]
    model.save_pretrained(folder)
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    first = load_file((folder / "model.safetensors").rename(folder / names[0]))
    places = dict.fromkeys(first, names[0])
    for number, name in enumerate(names[1:], 1):
        shard = {k.replace(".0.", f".{number}."): it for k, it in first.items() if ".0." in k}
        save_file(shard, folder / name, {"format": "pt"})
        places |= dict.fromkeys(shard, name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
