"""Writes the folder `pruned`: a tiny Llama that `fp8_torch` has calibrated to 2:4 and saved.

`calls.safetensors` has an input of each layer, and what the layer made of it in PyTorch.
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import fp8_torch


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_bias=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(std=0.02)
    fp8_torch.calibrate(model, [torch.randint(8, (4, 64))], "sparse", static=True, keep_worst=1)
    folder = Path(__file__).with_name("pruned")
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    calls: dict[str, torch.Tensor] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, fp8_torch.FrozenLinear):
            assert layer.input_scale is not None
            # Some of these values saturate.
            x = torch.randn(2, layer.in_features) * 300 * layer.input_scale
            calls |= {f"{name}.x": x, f"{name}.y": layer(x)}
    save_file(calls, folder / "calls.safetensors")


if __name__ == "__main__":
    main()
