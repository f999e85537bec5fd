"""Runs several benchmarks for one import of PyTorch, and goes on after one that fails."""

import importlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Command(NamedTuple):
    benchmark: str
    options: list[str]

    def __str__(self) -> str:
        return " ".join([self.benchmark, *self.options])

    def run(self) -> None:
        try:
            importlib.import_module(self.benchmark.replace("-", "_")).main(self.options)
        finally:
            sys.stdout.flush()


def run(commands: Sequence[Command]) -> None:
    """The benchmarks share a forked process until one fails. A process cannot recover from a fault
    on the device, so the next benchmark gets a new one."""
    importlib.import_module("torch")
    waiting, failed = list(commands), []
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            while waiting:
                command = waiting.pop(0)
                if not _succeeds(process, command):
                    failed.append(command.benchmark)
                    break
    if failed:
        sys.exit(f"error: these benchmarks failed: {', '.join(failed)}")


def _succeeds(process: ProcessPoolExecutor, command: Command) -> bool:
    print(f"\n## {command}\n", flush=True)
    start = time.monotonic()
    error = process.submit(command.run).exception()
    if isinstance(error, SystemExit):
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        error = error if error.code else None
    elif error:
        traceback.print_exception(error)
    print(f"\n{command.benchmark} took {time.monotonic() - start:.1f} s", flush=True)
    return error is None
