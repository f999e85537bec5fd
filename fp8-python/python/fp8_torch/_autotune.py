"""Autotuning, whose choices outlast the block that made them."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from . import _native


class _Tuners(NamedTuple):
    """Autotuners that share their choices."""

    cache: str | None
    base: _native.Autotuner
    tuning: _native.Autotuner
    frozen: _native.Autotuner


_tuners: _Tuners | None = None
# Not global, so that a thread that serves requests never stalls because another warms up.
_tune_mode = ContextVar("fp8_torch_tune_mode", default=False)


@contextlib.contextmanager
def autotune(
    tune_mode: bool = True, cache: str | os.PathLike[str] | None = None, *, vendors: bool = False
) -> Iterator[None]:
    """Chooses the plans of this thread's GEMMs by timing them, until the block ends.

    The first GEMM in each bucket of M tunes, which synchronizes. One that is being captured never
    does. The choices then hold after the block, on every thread.

        with fp8_torch.autotune(cache="plans.json"):
            model(sample)

    Args:
        tune_mode: If false, use the known choices and tune nothing.
        cache: A JSON file that choices are taken from and added to. Processes may share it. One
            that cannot be used is ignored, with a warning on stderr. Without it, the block carries
            on with the choices and the file of earlier blocks; another file replaces both.
        vendors: Let the back end "auto" choose cuBLASLt or cuDNN too, until the next block.

    Raises:
        TypeError: `tune_mode` is not a bool, or `cache` is not a path.
    """
    global _tuners
    if not isinstance(tune_mode, bool):
        raise TypeError(
            f"autotune: `tune_mode` must be a bool, but it is {tune_mode!r}; "
            "pass a file as `cache=`"
        )
    path = None if cache is None else os.path.abspath(os.path.expanduser(cache))
    if _tuners is not None and path in (None, _tuners.cache):
        path, base = _tuners.cache, _tuners.base
    else:
        base = _native.Autotuner(path)
    tuner = base.racing_vendors() if vendors else base
    _tuners = _Tuners(path, base, tuner, tuner.frozen())
    token = _tune_mode.set(tune_mode)
    try:
        yield
    finally:
        _tune_mode.reset(token)


def reset_autotune() -> None:
    """Forgets what `autotune` chose, so that the planner chooses again. No file is changed."""
    global _tuners
    _tuners = None


def current() -> _native.Autotuner | None:
    """The autotuner for a GEMM that is called now."""
    tuners = _tuners
    if tuners is None:
        return None
    return tuners.tuning if _tune_mode.get() else tuners.frozen
