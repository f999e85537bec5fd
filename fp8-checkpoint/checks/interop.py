"""Holds the `fp8` command against transformers and compressed-tensors, on the CPU.

    python interop.py FP8_COMMAND [decoding] [compressed-tensors] [fp8] [logits]

It needs torch, transformers, accelerate and compressed-tensors, and downloads SmolLM2, BERT,
Whisper and Flan-T5. For `logits`, espeak-ng speaks Whisper's input.
"""

import io
import math
import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path
from typing import Any

import architectures
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN_T5 = "google/flan-t5-small"
TEXT = Path(__file__).parent.parent / "LICENSE-APACHE"
WINDOWS, WINDOW = 4, 512
LARGEST_CHANGE = 0.04
LEAST_SQNR = 20
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."


def fp8(*arguments: object) -> None:
    subprocess.run([sys.argv[1], *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def perplexity(source: object) -> float:
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * WINDOW].view(WINDOWS, 1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return math.exp(sum(model(ids, labels=ids).loss.item() for ids in windows) / WINDOWS)


def check_perplexity(source: object, layout: str, schemes: list[str], scratch: Path) -> bool:
    original, passed = perplexity(source), True
    for scheme in schemes:
        folder = scratch / scheme
        fp8("quantize", source, folder, "--layout", layout, "--scheme", scheme)
        quantized = perplexity(folder)
        change = quantized / original - 1
        print(f"{layout} {scheme}: perplexity {original:.4f} -> {quantized:.4f}, {change:+.2%}")
        passed &= abs(change) < LARGEST_CHANGE
    return passed


def save_padded(folder: Path) -> Path:
    """SmolLM2, padded with zeros to multiples of 128. Random weights would hide any damage."""
    weights = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).state_dict()
    config = AutoConfig.from_pretrained(MODEL)
    # The norms now average over more values, which their gains and epsilon make up for.
    ratio = config.hidden_size / 768
    config.update({"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4})
    config.update({"head_dim": 64, "rms_norm_eps": config.rms_norm_eps * ratio})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    padded = {name: torch.zeros(like.shape) for name, like in model.state_dict().items()}
    for name, weight in weights.items():
        gain = math.sqrt(ratio) if "norm" in name else 1
        padded[name][tuple(map(slice, weight.shape))] = weight * gain
    model.load_state_dict(padded, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    return folder


def check_decoding(preset: str, scratch: Path) -> bool:
    """Lets compressed-tensors write a model with ragged blocks, and decodes it both ways."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 384, "vocab_size": 64}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=3)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    recipe = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, recipe)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.uniform_(2e-4, 1e-3)
    written, decoded = scratch / preset, scratch / f"{preset}-decoded"
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(written)
    compressor.update_config(written)

    fp8("dequantize", written, decoded, "--dtype", "f32")
    stored, ours = (load_file(folder / "model.safetensors") for folder in (written, decoded))
    names = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn]
    equal = sum(
        torch.equal(
            ours[name], dequantize(stored[name], stored[f"{name}_scale"], args=scheme.weights)
        )
        for name in names
    )
    print(f"{preset}: {equal} of {len(names)} weights decode to the same values")
    return equal == len(names) > 0


def real_inputs(name: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    if "whisper" in name:
        speech = subprocess.run(
            ["espeak-ng", "--stdout", SENTENCE], check=True, capture_output=True
        )
        with wave.open(io.BytesIO(speech.stdout)) as sound:
            rate, frames = sound.getframerate(), bytearray(sound.readframes(sound.getnframes()))
        samples = torch.frombuffer(frames, dtype=torch.int16)[None, None] / 2**15
        samples = torch.nn.functional.interpolate(samples, scale_factor=16000 / rate, mode="linear")
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
        features = extractor(samples.flatten().numpy(), sampling_rate=16000, return_tensors="pt")
        tokenizer.set_prefix_tokens(language="en", task="transcribe")
        tokens = tokenizer(" " + SENTENCE, return_tensors="pt").input_ids
        return {**features, "decoder_input_ids": tokens[:, :-1]}
    if "t5" in name:
        answer = (
            "Der schnelle braune Fuchs springt über den faulen Hund und läuft in den Wald zurück."
        )
        task = f"Translate English to German: {SENTENCE}"
        return dict(tokenizer(task, text_target=answer, return_tensors="pt"))
    return dict(tokenizer(TEXT.read_text(), max_length=256, truncation=True, return_tensors="pt"))


def check_logits(name: str, layout: str, scratch: Path) -> bool:
    """The `fp8` layout is loaded both as on a CPU and as on a GPU."""
    kind = getattr(transformers, AutoConfig.from_pretrained(name).architectures[0])
    inputs, folder = real_inputs(name), scratch / "quantized"
    expected = kind.from_pretrained(name)(**inputs).logits
    fp8("quantize", name, folder, "--layout", layout)
    found = [kind.from_pretrained(folder)(**inputs).logits]
    if layout == "fp8":
        with architectures.as_on_a_gpu():
            found.append(kind.from_pretrained(folder)(**inputs).logits)
    sqnr = min(-20 * math.log10(architectures.error(logits, expected)) for logits in found)
    print(f"{name} {layout}: logits at {sqnr:.1f} dB")
    shutil.rmtree(folder)
    return sqnr >= LEAST_SQNR


def main() -> int:
    torch.set_grad_enabled(False)
    results = []
    for check in sys.argv[2:] or ["decoding", "compressed-tensors", "fp8", "logits"]:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            if check == "decoding":
                results += [check_decoding(p, scratch) for p in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")]
            elif check == "logits":
                names = ["openai/whisper-tiny", "google-bert/bert-base-uncased", FLAN_T5]
                results += [check_logits(name, "compressed-tensors", scratch) for name in names]
                results.append(check_logits(FLAN_T5, "fp8", scratch))
            elif check == "fp8":
                padded = save_padded(scratch / "padded")
                results.append(check_perplexity(padded, check, ["tensor", "block"], scratch))
            else:
                results.append(check_perplexity(MODEL, check, ["tensor", "row", "block"], scratch))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
