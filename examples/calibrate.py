"""From a hub name to a calibrated model, which it measures, saves, loads again and prompts.

    python examples/calibrate.py --output smol-fp8
    python examples/calibrate.py --output smol-sparse --scheme sparse --steps 16

The default texts are chapters of the Python Language Reference, which come with Python
(copyright Python Software Foundation, under the PSF License Agreement).
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_torch

WINDOW = 512
CHAPTERS = ["compound", "specialnames"]
EVAL_CHAPTERS = ["types"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--scheme", default="row", choices=["row", "tensor", "block", "weight-only", "sparse"])
    add("--static", action="store_true", help="static scales for the activations")
    add("--plain", action="store_true", help="round to nearest, and prune by magnitude")
    add("--keep-worst", type=int, default=0, help="layers to leave in 16 bits, or dense")
    add("--steps", type=int, default=0, help="of fine-tuning, for the sparse scheme")
    add("--tokens", type=int, default=8192, help="to calibrate on, and as many to measure on")
    add("--text", type=Path, help="to calibrate on, and what follows that to fine-tune on")
    add("--eval-text", type=Path, help="to measure on")
    add("--report", type=Path, help="a JSON file to write")
    add("--output", type=Path, help="a folder to save the model in")
    args = parser.parse_args()
    if args.steps and (args.scheme != "sparse" or args.static):
        parser.error("--steps goes with --scheme sparse, and without --static")
    if args.tokens < WINDOW:
        parser.error(f"--tokens must be at least {WINDOW}")
    return args


def windows(tokenizer, file: Path | None, chapters: list[str], count: int) -> list[dict]:
    """The first `count` windows of a text, each a batch."""
    if file:
        text = file.read_text(encoding="utf-8-sig")
    else:
        text = " ".join(word for chapter in chapters for word in topics[chapter].split())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : count * WINDOW]
    if ids.numel() < count * WINDOW:
        raise SystemExit(
            f"{file or chapters} has {ids.numel()} tokens, but {count * WINDOW} are needed"
        )
    return [{"input_ids": window, "labels": window} for window in ids.split(WINDOW, dim=1)]


def loss(model, batch: dict) -> torch.Tensor:
    return model(**{key: ids.to(model.device) for key, ids in batch.items()}, use_cache=False).loss


@torch.no_grad()
def perplexity(model, batches: list[dict]) -> float:
    return math.exp(sum(loss(model, batch).item() for batch in batches) / len(batches))


def fine_tune(model, batches: list[dict]) -> None:
    """Trains only the sparse layers, on one batch a step, and freezes them again."""
    fp8_torch.convert_to_sparse_training(model.requires_grad_(False))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-4, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for step, batch in enumerate(batches, 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            value = loss(model, batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"Step {step}: loss {value.item():.3f}", flush=True)
    fp8_torch.quantize_(model, "sparse")


def main() -> None:
    args = parse()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, count = AutoTokenizer.from_pretrained(args.model), args.tokens // WINDOW
    batches = windows(tokenizer, args.text, CHAPTERS, count + args.steps)
    eval_batches = windows(tokenizer, args.eval_text, EVAL_CHAPTERS, count)
    # Most CPUs are slow in bf16, and small steps of training would vanish in it.
    dtype = torch.float32 if device == "cpu" or args.steps else "auto"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)

    start, cpu_start = time.perf_counter(), time.process_time()
    report = fp8_torch.calibrate(
        model,
        batches[:count],
        args.scheme,
        static=args.static,
        compensate=not args.plain,
        keep_worst=args.keep_worst,
        eval_batches=eval_batches,
        device=device,
    )
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    print(f"{report}\n\nThat took {seconds:.0f} s, and {cpu_seconds:.0f} s of CPU time.")
    print(
        f"Perplexity: {math.exp(report.original_loss):.3f} before, {math.exp(report.loss):.3f} now"
    )
    if args.report:
        args.report.write_text(report.to_json())

    if args.steps:
        fine_tune(model.to(device), batches[count:])
        print(f"Perplexity after fine-tuning: {perplexity(model, eval_batches):.3f}")

    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        served = fp8_torch.from_pretrained(args.output, device_map=device)
        prompt = tokenizer("A list in Python is", return_tensors="pt").to(device)
        print(tokenizer.decode(served.generate(**prompt, max_new_tokens=24, do_sample=False)[0]))


if __name__ == "__main__":
    main()
