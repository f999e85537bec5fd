"""Has an `fp8` command quantize a small model in each scheme and layout, and decode it again.

usage: models.py FP8_COMMAND FOLDER
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

# Each layer spans two blocks of 128, one of them partial.
SHAPES = {
    "model.layers.0.mlp.up_proj.weight": (144, 16),
    "model.layers.0.mlp.up_proj.bias": (144,),
    "model.layers.0.mlp.down_proj.weight": (16, 144),
    "model.norm.weight": (16,),
    "lm_head.weight": (4, 16),
}
SCHEMES = {"compressed-tensors": ["tensor", "row", "block"], "fp8": ["tensor", "block"]}


def write_source(folder: Path, shards: int) -> Path:
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "float32"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def main(command: str, out: Path, scratch: Path) -> None:
    def fp8(*arguments: str | Path) -> bytes:
        return subprocess.check_output([command, *arguments])

    out.mkdir(parents=True)
    source = write_source(scratch / "source", 1)
    for layout, schemes in SCHEMES.items():
        for scheme in schemes:
            model = out / f"{layout}-{scheme}"
            fp8("quantize", source, model, "--layout", layout, "--scheme", scheme)
    fp8("quantize", write_source(scratch / "sharded", 2), out / "sharded")
    # The layouts name a scheme's codes and scales differently, but their values are the same.
    for scheme in SCHEMES["compressed-tensors"]:
        fp8("dequantize", out / f"compressed-tensors-{scheme}", scratch / scheme)
        decoded = (scratch / scheme / "model.safetensors").read_bytes()
        (out / f"decoded-{scheme}.safetensors").write_bytes(decoded)
    (out / "inspect.json").write_bytes(fp8("inspect", out / "fp8-block", "--json"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2]), Path(scratch))
