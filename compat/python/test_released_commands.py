"""The released commands and flags still work. `cargo xtask test` sets FP8_COMMAND."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "compat/stored/0.1.0"

XTASK = [
    "test --gpu --no-cuda filter",
    "bundle --weights file --torchao --profile dev",
    "dist --prefix folder",
    "wheel --out folder --profile dev",
    "bindgen --check",
]
TIMING = "--shapes decode --rounds 1 --round-us 1"
BENCH = [
    TIMING,
    f"dense {TIMING} --sets main held-out --races gemm no-overlap chain invariant planner backend",
    *(f"{name} {TIMING}" for name in ["batched", "blockwise", "grouped", "weight-only"]),
    f"linear {TIMING} --torchao tensorwise rowwise rowwise_with_gw_hp --only race --workers 1",
    "host --rounds 1",
    "vendor-bits",
    "quantize --cases row --rounds 1 --only compile --workers 1",
    f"sparse {TIMING} --races gemm compress --no-tune",
    "chart file.csv --mode precise --output file.svg",
]
# One process parses them all, since PyTorch is slow to import.
PARSE_EACH = """
import contextlib, runpy, sys
for line in sys.argv[1:]:
    sys.argv = ["bench", *line.split(), "--unknown"]
    with contextlib.suppress(SystemExit):
        runpy.run_path("bench", run_name="__main__")
"""


@pytest.fixture
def command():
    return Path(os.environ["FP8_COMMAND"])


@pytest.fixture
def fp8(command):
    return lambda *arguments: subprocess.check_output([command, *arguments], text=True)


def errors(*command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr


def test_fp8_dequantizes_and_quantizes_with_each_flag(fp8, tmp_path):
    plain, quantized = tmp_path / "plain", tmp_path / "quantized"
    for dtype in ["bf16", "f16", "f32"]:
        fp8("dequantize", STORED / "sharded", plain, "--dtype", dtype, "--force")
    for layout, scheme in [
        ("compressed-tensors", "tensor"),
        ("compressed-tensors", "row"),
        ("compressed-tensors", "block"),
        ("fp8", "tensor"),
        ("fp8", "block"),
    ]:
        options = ["--layout", layout, "--scheme", scheme, "--force"]
        fp8("quantize", plain, quantized, *options, "--ignore", "up_proj", "--ignore", "re:lm_")
        [found] = json.loads(fp8("inspect", quantized, "--json"))["layers"]
        assert found["name"].endswith("down_proj")
        assert found["granularity"] == scheme


def test_fp8_inspect_keeps_its_json_fields(fp8):
    def within(today, released):
        if isinstance(released, dict):
            return {key: within(today.get(key), value) for key, value in released.items()}
        if isinstance(released, list):
            return [within(*pair) for pair in zip(today, released, strict=True)]
        return today

    released = json.loads((STORED / "inspect.json").read_text())
    today = json.loads(fp8("inspect", STORED / "fp8-block", "--json"))
    assert within(today, released) == released


# The rest would build or time things. So each line ends in a flag that never existed, and the
# command must name that one as the first that it does not know.


@pytest.mark.parametrize("line", XTASK)
def test_xtask_takes_its_flags(line):
    assert "unexpected argument `--unknown`" in errors("cargo", "xtask", *line.split(), "--unknown")


def test_the_demo_takes_its_flags(command):
    flags = ["--weights", "file", "--tokens", "1", "--cut", "file", "--sparse", "--unknown"]
    assert "unexpected argument `--unknown`" in errors(command.with_name("fp8-demo"), *flags)


def test_the_benchmarks_take_their_flags():
    output = errors(sys.executable, "-c", PARSE_EACH, *BENCH)
    found = [line.partition("error: ")[2] for line in output.splitlines() if "error: " in line]
    assert found == ["unrecognized arguments: --unknown"] * len(BENCH), output
