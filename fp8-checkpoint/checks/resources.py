"""Times `fp8 quantize` from the page cache, and finds the least memory that it runs in.

    python resources.py FP8_COMMAND

It needs Linux, torch and safetensors. The kernel's limit on a process's data counts the heap and
the threads' stacks, and not the mapped model.
"""

import bisect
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

LAYERS, SIDE, RUNS = 16, 4096, 5
TENSOR_BYTES = SIDE * SIDE * 2
# Limits on memory to try, in units of the largest tensor.
RATIOS = [quarters / 4 for quarters in range(1, 17)]


def seconds(source: Path, scheme: str, ratio: float | None = None) -> float | None:
    """The time of one run, or None if it fails."""

    def limit() -> None:
        if ratio is not None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (int(ratio * TENSOR_BYTES),) * 2)

    out = source.with_name("out")
    shutil.rmtree(out, ignore_errors=True)
    command: list[str | Path] = [sys.argv[1], "quantize", source, out, "--scheme", scheme]
    start = time.perf_counter()
    status = subprocess.run(command, preexec_fn=limit, capture_output=True, check=False).returncode
    return None if status else time.perf_counter() - start


def report(source: Path, scheme: str) -> None:
    times = [time for _ in range(RUNS) if (time := seconds(source, scheme)) is not None]
    if len(times) < RUNS:
        sys.exit(f"{scheme}: the command failed")
    speeds = sorted(LAYERS * TENSOR_BYTES / 1e6 / time for time in times)
    least = bisect.bisect(RATIOS, False, key=lambda r: seconds(source, scheme, r) is not None)
    print(
        f"{scheme}: {statistics.median(speeds):.0f} MB/s ({speeds[0]:.0f} to {speeds[-1]:.0f}),"
        f" runs in {RATIOS[least]} times the largest tensor"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "weights.safetensors"
        weight = torch.randn(SIDE, SIDE).bfloat16()
        save_file({f"layers.{i}.proj.weight": weight.clone() for i in range(LAYERS)}, model)
        for name in ("tensor", "row", "block"):
            report(model, name)
