"""Times `fp8 quantize` from the page cache, and finds the least memory that it runs in.

    python resources.py FP8_COMMAND

It needs Linux, torch and safetensors. The kernel's limit on a process's data counts the heap and
the threads' stacks, and not the mapped model.
"""

import bisect
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

RUNS = 5
# Limits on memory to try, in units of the largest tensor.
RATIOS = [quarters / 4 for quarters in range(1, 17)]


def seconds(source: Path, options: str, memory: float | None = None) -> tuple[float, float] | None:
    """The time of one run, on the clock and on all cores, or None if it fails."""

    def limit() -> None:
        if memory is not None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (int(memory),) * 2)

    def now() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    out = source.with_name("out")
    shutil.rmtree(out, ignore_errors=True)
    command: list[str | Path] = [sys.argv[1], "quantize", source, out, *options.split()]
    start = now()
    status = subprocess.run(command, preexec_fn=limit, capture_output=True, check=False).returncode
    end = now()
    return None if status else (end[0] - start[0], end[1] - start[1])


def least_memory(source: Path, options: str, unit: int) -> float:
    def suffices(ratio: float) -> bool:
        return seconds(source, options, ratio * unit) is not None

    return RATIOS[bisect.bisect(RATIOS, False, key=suffices)]


def report(model_type: str, name: str, shape: list[int], count: int, cases: list[str]) -> None:
    """Measures a model of `count` bf16 tensors, one in each layer."""
    weight = torch.randn(shape, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "model"
        source.mkdir()
        tensors = {f"model.layers.{i}.{name}": weight.clone() for i in range(count)}
        save_file(tensors, source / "model.safetensors")
        config = {"model_type": model_type, "hidden_size": 2048}
        (source / "config.json").write_text(json.dumps(config))
        for options in cases:
            times = [time for _ in range(RUNS) if (time := seconds(source, options)) is not None]
            if len(times) < RUNS:
                sys.exit(f"{model_type} {options}: the command failed")
            megabytes = count * weight.nbytes / 1e6
            speeds = sorted(megabytes / clock for clock, _ in times)
            print(
                f"{model_type} {options}: {statistics.median(speeds):.0f} MB/s"
                f" ({speeds[0]:.0f} to {speeds[-1]:.0f}),"
                f" {statistics.median(cpu for _, cpu in times):.2f} CPU s for {megabytes:.0f} MB,"
                f" runs in {least_memory(source, options, weight.nbytes)} times the largest tensor"
            )


if __name__ == "__main__":
    # With no memory left, Rust's runtime can deadlock as it prints a backtrace.
    os.environ["RUST_BACKTRACE"] = "0"
    schemes = [f"--scheme {scheme}" for scheme in ("tensor", "row", "block")]
    report("llama", "mlp.up_proj.weight", [4096, 4096], 16, schemes)
    # Both stacks are [E, K, N], so they are transposed as well.
    report("llama4_text", "feed_forward.experts.gate_up_proj", [4, 2048, 8192], 4, schemes[1:2])
    stacked = ["--layout fp8 --stacked-experts"]
    report("qwen3_vl_moe_text", "mlp.experts.gate_up_proj", [20, 2048, 1536], 4, stacked)
