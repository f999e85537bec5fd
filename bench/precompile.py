"""Compiles the peers that need it ahead of a benchmark, in parallel, into their caches on disk."""

import argparse
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from options import positive, renamed

Job = TypeVar("Job")


@dataclass
class Peer(Generic[Job]):
    module: str
    compile: Callable[[Job], object]
    """Calls the peer once on the GPU. It runs in a worker process."""


def add_options(parser: argparse.ArgumentParser, max_workers: int = 16) -> None:
    parser.add_argument(
        "--only",
        type=renamed({"race": "time"}),
        choices=("compile", "time"),
        help="`compile` fills the peers' caches and times nothing, so it can share the GPU",
    )
    parser.add_argument(
        "--workers",
        type=positive,
        default=min(max_workers, len(os.sched_getaffinity(0))),
        help="processes that compile the peers (%(default)s)",
    )


def run(args: argparse.Namespace, peer: Peer[Job], jobs: Sequence[Job]) -> None:
    """Gives the jobs to worker processes, if the peer is installed.

    Under `--only compile` it then exits. Otherwise a job that fails stops nothing, since the
    benchmark meets the same error and reports it.
    """
    failures = 0
    if jobs and args.only != "time" and importlib.util.find_spec(peer.module):
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(args.workers, len(jobs)), context) as pool:
            futures = [pool.submit(_run_job, peer, job) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            if error := future.exception():
                print(f"error: compiling {job}: {type(error).__name__}: {error}", file=sys.stderr)
                failures += 1
    if args.only == "compile":
        sys.exit(f"error: {failures} of {len(jobs)} jobs failed to compile" if failures else 0)


def configure_inductor() -> None:
    """The workers and the timing process must all call this: the settings are in the cache keys."""
    from torch._inductor import config

    # The workers share the GPU, so their choices among a kernel's configurations are noise. This
    # makes the timing process choose afresh.
    config.autotune_local_cache = False
    config.compile_threads = 1


def _run_job(peer: Peer[Job], job: Job) -> None:
    peer.compile(job)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises if the peer's kernel faulted
        torch.cuda.empty_cache()
