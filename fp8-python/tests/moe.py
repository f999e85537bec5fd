"""Mixtures of experts in plain PyTorch, for the tests of both layers."""

import pytest
import torch

# Each changes the choices among four experts.
ROUTINGS = {
    "random": lambda choices: choices,
    "every token twice in one expert": lambda choices: torch.full_like(choices, 2),
    "empty experts at both ends": lambda choices: 1 + choices % 2,
    "ids out of range": lambda choices: choices * 2 - 1,
}

MODELS = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 16,
    },
}


def tiny_model(name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
    }
    config = transformers.AutoConfig.for_model(name, **sizes | MODELS[name] | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def choose(tokens, experts, device):
    """Two experts for each token, and their weights."""
    largest, choices = torch.randn(tokens, experts, device=device).topk(2)
    return choices, largest.softmax(-1)


def mixture(experts, x, choices, weights, biases=None):
    """In f32, with every token through every expert."""
    gate_up_bias, down_bias = (bias[:, None] for bias in biases) if biases else (0, 0)
    gate, up = (x.float() @ experts.gate_up_proj.float().mT + gate_up_bias).chunk(2, -1)
    results = (experts.act_fn(gate) * up) @ experts.down_proj.float().mT + down_bias
    chosen = choices == torch.arange(len(results), device=x.device)[:, None, None]
    return (results * (chosen * weights).sum(-1, keepdim=True)).sum(0).to(x.dtype)


def relative_error(got, expected):
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())
