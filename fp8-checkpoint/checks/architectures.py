"""Quantizes a tiny model of each of transformers' architectures, and loads it in transformers.

    python architectures.py FP8_COMMAND CACHE_FOLDER [MODEL_TYPE]...

The tiny originals are kept in the cache, so that a second run is faster. It fails if a model is
broken, or if under 95% of them are quantized in the default layout.
"""

import contextlib
import copy
import io
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import tiny
import torch
from safetensors.torch import load_file
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

E4M3 = torch.float8_e4m3fn
# Relative errors. Rounding a weight to E4M3 costs under 4%, and a lost scale a factor of 1000.
WEIGHT_ERROR, LOGIT_ERROR = 0.05, 0.15
QUANTIZED_SHARE, QUANTIZED_MODELS = 0.9, 0.95
WITHOUT_TEXT = [
    *("audio-spectrogram-transformer", "beit", "convnext", "deit", "dinov2", "hubert"),
    *("moonshine", "parakeet_ctc", "segformer", "siglip_vision_model", "speech_to_text", "swin"),
    *("vision-encoder-decoder", "vit", "wav2vec2", "wavlm", "whisper", "yolos"),
]


class Refused(Exception):
    """The command wrote no model, and said why."""


class Warned(Exception):
    """transformers misreads the model on a CPU, as the command said that it would."""


@dataclass
class Original:
    folder: Path
    model: Any
    report: dict[str, Any]
    # Both are None for a model that runs on none of the example inputs.
    inputs: tiny.Config | None = None
    logits: torch.Tensor | None = None
    is_sensitive: bool = False


def load(kind: Any, folder: Path) -> tuple[Any, dict[str, Any]]:
    # compressed-tensors draws progress bars.
    with contextlib.redirect_stderr(io.StringIO()):
        model, report = kind.from_pretrained(
            folder, output_loading_info=True, experts_implementation="eager"
        )
    return model, report


def original(model_type: str, folder: Path) -> Original:
    if not (folder / "model.safetensors").exists():
        tiny.build(model_type).save_pretrained(folder)
    found = Original(folder, *load(tiny.classes(model_type)[0], folder))
    missing = found.report["missing_keys"]
    assert len(missing) < len(found.model.state_dict()) / 4, "it does not load even unquantized"
    with contextlib.suppress(Exception):
        found.inputs = tiny.working_inputs(found.model)
        found.logits = tiny.run(found.model, found.inputs)
    return found


def dequantize(codes: torch.Tensor, scales: torch.Tensor, blocks: bool) -> torch.Tensor:
    for axis in (-2, -1) if scales.ndim else ():
        length = codes.shape[axis]
        block = 128 if blocks else length // scales.shape[axis]
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, length)
    return codes.float() * scales


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """transformers builds the modules that it would on a GPU, and their GEMM runs in f32."""

    def gemm(
        x: Any, codes: Any, scales: Any, block_size: Any, bias: Any = None, *_: Any, **__: Any
    ) -> Any:
        return torch.nn.functional.linear(x, dequantize(codes, scales, bool(block_size)), bias)

    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(finegrained_fp8, "fp8_linear", gemm),
    ):
        yield


def real_weights(model: Any) -> dict[str, torch.Tensor]:
    """Every weight of a loaded model, with its scales applied, under the original's names."""
    state = dict(model.named_parameters(remove_duplicate=False))
    has_blocks = bool(
        getattr(getattr(model.config, "quantization_config", None), "weight_block_size", None)
    )
    for name, codes in list(state.items()):
        if codes.dtype == E4M3:
            scales = state.get(f"{name}_scale_inv")
            assert scales is not None, f"{name} has no scale"
            state[name] = dequantize(codes, scales, has_blocks)
    for path, module in model.named_modules():
        if isinstance(module, finegrained_fp8.FP8GroupedLinear):
            module.weight.data = state[f"{path}.weight"]  # It has a GPU kernel of its own.
        if type(module).__name__ == "SequentialLlama4TextExperts":
            gate_up = [torch.cat([e.gate_proj.weight, e.up_proj.weight]).T for e in module]
            state[f"{path}.gate_up_proj"] = torch.stack(gate_up)
            state[f"{path}.down_proj"] = torch.stack([e.down_proj.weight.T for e in module])
    return state


def error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error, with masked logits left out. Speech may come out at another length."""
    assert not got.isnan().any(), "it gives NaN"
    if got.shape != expected.shape:
        return math.inf
    finite = expected.abs() < 1e30
    return float((got - expected)[finite].double().norm() / (expected[finite].norm() + 1e-30))


def rounding_error(source: Original, inputs: tiny.Config, logits: torch.Tensor) -> float:
    """How far the logits move when PyTorch alone rounds the linear layers' weights and inputs."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / torch.finfo(E4M3).max
        return (x / scales).to(E4M3).float() * scales

    model = copy.deepcopy(source.model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, arguments: tuple(map(rounded, arguments)))
    return error(tiny.run(model, inputs), logits)


def compare(source: Original, folder: Path) -> None:
    """Fails unless the model in `folder` loads, and is close to the original."""
    model, report = load(type(source.model), folder)
    for kind in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        keys = sorted(set(report[kind]) - set(source.report[kind]))
        assert not keys, f"{kind}: {keys[:3]}"
    with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
        if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
            compressor.decompress_model(model)
        weights = real_weights(model)
        for name, expected in source.model.named_parameters():
            if name not in source.report["missing_keys"]:
                off = error(weights[name], expected)
                assert off < WEIGHT_ERROR, f"{name} is off by {off:.2g}"
    if source.inputs is not None and source.logits is not None:
        off = error(tiny.run(model, source.inputs), source.logits)
        if off >= LOGIT_ERROR:
            # With random weights, some architectures magnify any rounding.
            least, source.is_sensitive = rounding_error(source, source.inputs, source.logits), True
            assert off <= 2 * least, f"the logits are off by {off:.2g}, and {least:.2g} is due"


def quantize(command: str, source: Path, folder: Path, *options: str) -> str:
    """Returns the command's warnings."""
    arguments = [command, "quantize", str(source), str(folder), "--force", *options]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode == 1:
        raise Refused(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return done.stderr


def share(source: Original, folder: Path) -> float:
    """How much of the linear and expert weights, heads aside, is FP8 in `folder`."""
    model, sizes = source.model, dict[int, int]()
    heads = [model.get_output_embeddings(), getattr(model, "classifier", None)]
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for path, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        is_head = any(module is head for head in heads) or "lm_head" in path
        is_head |= id(getattr(module, "weight", None)) in embeddings
        if (is_linear or "expert" in type(module).__name__.lower()) and not is_head:
            own = module.parameters(recurse=False)
            sizes |= {id(weight): weight.numel() for weight in own if weight.ndim > 1}
    written = load_file(folder / "model.safetensors").values()
    quantized = sum(tensor.numel() for tensor in written if tensor.dtype == E4M3)
    return float(quantized / max(sum(sizes.values()), 1))


def check(command: str, source: Original, folder: Path, *options: str) -> float:
    """Quantizes and loads a model, and returns its share of FP8."""
    warnings = quantize(command, source.folder, folder, *options)
    if "fp8" in options:
        with as_on_a_gpu():
            compare(source, folder)
    try:
        compare(source, folder)
    except Exception:
        # Without an FP8 GPU, transformers dequantizes the `fp8` layout, and knows neither of these.
        if not re.search("partial blocks in the fp8 layout|stacks of FP8 experts", warnings):
            raise
        raise Warned from None
    return share(source, folder)


def outcome(command: str, source: Original, layout: str) -> tuple[str, str]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            found = check(command, source, Path(scratch) / "out", "--layout", layout)
    except Refused as refusal:
        return "refused", str(refusal)
    except Warned:
        return "warned", "of partial blocks"
    except Exception as failure:
        return "BROKEN", f"{type(failure).__name__}: {failure}"
    return "quantized" if found >= QUANTIZED_SHARE else "partly", f"{found:.0%}"


def main(command: str, cache: str, *chosen: str) -> int:
    tiny.quiet_and_offline()
    counts = {name: Counter[str]() for name in ("models", "compressed-tensors", "fp8")}
    for model_type in chosen or tiny.model_types():
        try:
            has_text = tiny.takes_text(tiny.classes(model_type)[0])
            if not (chosen or has_text or model_type in WITHOUT_TEXT):
                continue
            source = original(model_type, Path(cache) / model_type)
        except Exception as failure:
            counts["models"]["not built"] += 1
            print(model_type, "not built:", " ".join(str(failure).split())[:200], flush=True)
            continue
        counts["models"]["with text" if has_text else "without text"] += 1
        counts["models"]["compared by weights alone"] += source.logits is None
        for layout in ("compressed-tensors", "fp8"):
            result, detail = outcome(command, source, layout)
            counts[layout][result] += 1
            print(model_type, layout, result, " ".join(detail.split())[:200], flush=True)
        counts["models"]["held to twice PyTorch's rounding"] += source.is_sensitive
    for name, count in counts.items():
        print(f"{name}: {dict(count)}")
    default = counts["compressed-tensors"]
    broken = default["BROKEN"] + counts["fp8"]["BROKEN"]
    print(f"{broken} are broken, and {default['quantized'] / default.total():.1%} are quantized")
    return int(broken > 0 or default["quantized"] < QUANTIZED_MODELS * default.total())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
