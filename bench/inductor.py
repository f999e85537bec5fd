"""Compiles peers ahead of a race, in parallel processes, into Inductor's caches on disk."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from command import positive

Job = TypeVar("Job")


def add_options(parser: argparse.ArgumentParser, max_workers: int) -> None:
    parser.add_argument(
        "--only",
        choices=("compile", "race"),
        help="`compile` fills Inductor's cache and times nothing, so it can share the GPU",
    )
    parser.add_argument(
        "--workers",
        type=positive,
        default=min(max_workers, len(os.sched_getaffinity(0))),
        help="processes that compile the peers (%(default)s)",
    )


def precompile(
    args: argparse.Namespace, run_once: Callable[[Job], None], jobs: Sequence[Job]
) -> None:
    """Gives the jobs to workers, and this process their settings, which are in the caches' keys."""
    if jobs and args.only != "race":
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(args.workers, len(jobs)), context, _configure) as pool:
            list(pool.map(run_once, jobs))
    _configure()


def _configure() -> None:
    from torch._inductor import config

    # The workers share the GPU, so their choices among a kernel's configurations are noise. This
    # makes the racing process choose afresh.
    config.autotune_local_cache = False
    config.compile_threads = 1
