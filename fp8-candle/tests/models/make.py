"""Writes a tiny random model of each family beside this file, with its logits for a text."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

SHARED = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}
# More than one of the example's chunks of queries.
TOKENS = 280

torch.manual_seed(0)
torch.set_grad_enabled(False)
for family, settings in FAMILIES.items():
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SHARED, **settings)
    ).eval()
    for name, values in model.named_parameters():
        # Every layer keeps its input's variance, and no norm or bias is neutral, so each counts.
        deviation = 0.3 if values.ndim == 1 else 1 if "embed" in name else values.shape[-1] ** -0.5
        values.normal_(1 if "norm" in name else 0, deviation)
        values.copy_(values.bfloat16())
    tokens = torch.randint(SHARED["vocab_size"], (TOKENS,))
    logits = model(tokens[None]).logits[0]
    folder = Path(__file__).parent / family
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    save_file({"tokens": tokens, "logits": logits}, folder.with_suffix(".safetensors"))
