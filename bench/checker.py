"""Checks the candidates, times them, and remembers which of them failed."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import NamedTuple

import torch

import timing
from report import TimesFile
from shapes import AnyShape


class Tolerance(NamedTuple):
    relative: float
    """Of the error's norm."""
    element: float
    """Of any one element, as a share of the RMS, since a few wrong ones hide in a norm."""


# Rounding to bf16 and fast accumulation each cost a few parts in a thousand on normal data.
SAME_CODES = Tolerance(relative=1e-2, element=0.25)


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance = SAME_CODES) -> None:
    """Raises unless `result` is right. Then fills it with NaN, since its memory will be the next
    candidate's output, and a candidate that writes nothing must not pass."""
    if result.shape != expected.shape:
        raise ValueError(f"its result is {tuple(result.shape)}, not {tuple(expected.shape)}")
    difference, norm = result.float() - expected, float(expected.norm())
    result.fill_(torch.nan)
    relative = float(difference.norm()) / norm
    element = float(difference.abs_().max()) / (norm / expected.numel() ** 0.5)
    if not (relative < tolerance.relative and element < tolerance.element):
        raise ValueError(
            f"its result is wrong: the relative error is {relative:.2g}, "
            f"and the worst element is off by {element:.2g} of the RMS"
        )


class Candidate(NamedTuple):
    call: Callable[[int], torch.Tensor]
    """Takes the index of the copy of the weights to use."""
    expected: torch.Tensor
    plan: str = ""
    result: Callable[[], torch.Tensor] | None = None
    """Gives what to check, where that is not simply what `call` returns."""
    tolerance: Tolerance = SAME_CODES


Builders = dict[str, Callable[[], Candidate]]
"""Candidates by name. Each is built on demand, so that an error in one leaves the others."""


class Case(NamedTuple):
    """What is timed on one shape."""

    builders: Mapping[str, Callable[[], Candidate]]
    copies: int


@dataclass
class Checker:
    """A candidate that raises an error or is wrong gets no time, and the others go on, so that one
    run shows every fault. `finish` then fails. A peer that is not installed is no fault."""

    device: torch.device
    device_name: str
    rounds: int
    round_us: float
    without: Sequence[str] = ()
    """Patterns for the names of candidates to leave out."""
    faults: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)
    """The reason, by candidate."""

    def wants(self, name: str) -> bool:
        if any(fnmatch(name, pattern) for pattern in self.without):
            self.not_run[name] = "left out by --without"
        return name not in self.not_run

    @contextlib.contextmanager
    def attempt(self, name: str, where: object) -> Iterator[None]:
        """Records an exception as a fault of `name`, and suppresses it."""
        try:
            yield
        except ModuleNotFoundError as error:
            self.not_run[name] = f"the module {error.name} is not installed"
        except Exception as error:
            self._record(name, where, error)
            # This raises if the device has faulted, after which nothing more can run.
            torch.cuda.synchronize()

    def time(
        self, calls: Mapping[str, timing.Call], copies: int, where: object
    ) -> dict[str, float]:
        return timing.measure(
            calls, copies, self.rounds, self.round_us, lambda name: self.attempt(name, where)
        )

    def series(
        self,
        name: str,
        shapes: Sequence[AnyShape],
        prepare: Callable[[AnyShape, torch.device], Case],
    ) -> TimesFile[AnyShape]:
        """Checks and times the candidates of each shape in turn, into the CSV file `name`."""
        results: TimesFile[AnyShape] = TimesFile(name, self.device_name)
        try:
            for shape in with_progress(shapes):
                with self.attempt("the set-up", shape):
                    results.add(shape, *self._run_case(shape, prepare(shape, self.device)))
        except Exception as error:
            self._record("the device", name, error)
        # A shape with no times keeps the goals that cover it from being reported as met.
        results.times = {shape: results.times.get(shape, {}) for shape in shapes}
        return results

    def finish(self) -> None:
        for name, reason in self.not_run.items():
            print(f"not run: {name}: {reason}")
        if self.faults:
            names = ", ".join(dict.fromkeys(self.faults))
            sys.exit(f"error: these figures are incomplete, because of faults in {names}")

    def _run_case(self, shape: object, case: Case) -> tuple[dict[str, float], dict[str, str]]:
        """The times and the plans of the candidates whose results are right."""
        calls, plans = {}, {}
        for name, build in case.builders.items():
            if self.wants(name):
                with self.attempt(name, shape):
                    plans[name] = (candidate := build()).plan
                    with self.attempt(name, f"{shape} {candidate.plan}".rstrip()):
                        result = candidate.result() if candidate.result else candidate.call(0)
                        check(result, candidate.expected, candidate.tolerance)
                        calls[name] = candidate.call
        return self.time(calls, case.copies, shape), plans

    def _record(self, name: str, where: object, error: Exception) -> None:
        print(f"error: {name} at {where}: {type(error).__name__}: {error}", file=sys.stderr)
        self.faults.append(name)


def with_progress(shapes: Sequence[AnyShape]) -> Iterator[AnyShape]:
    for done, shape in enumerate(shapes):
        if sys.stderr.isatty():
            print(f"{done}/{len(shapes)} {shape!s:32}", end="\r", file=sys.stderr)
        yield shape
