"""Checks the contenders, times them, and remembers which of them failed."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import timing
from report import TimesFile
from shapes import AnyCase, Case


class Tolerance(NamedTuple):
    relative: float
    """Of the error's norm."""
    element: float
    """Of any one element, as a share of the RMS, since a few wrong ones hide in a norm."""


# Rounding to bf16 and fast accumulation each cost a few parts in a thousand on normal data.
SAME_CODES = Tolerance(relative=1e-2, element=0.25)


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance = SAME_CODES) -> None:
    """Raises unless `result` is right. Spoils it too, since its memory will be the next
    contender's output, and one that wrote nothing must not pass."""
    if result.shape != expected.shape:
        raise ValueError(f"its result is {tuple(result.shape)}, not {tuple(expected.shape)}")
    difference, norm = result - expected, float(expected.norm())
    result.fill_(torch.nan)
    relative = float(difference.norm()) / norm
    element = float(difference.abs_().max()) / (norm / expected.numel() ** 0.5)
    if not (relative < tolerance.relative and element < tolerance.element):
        raise ValueError(
            f"its result is wrong: the relative error is {relative:.2g}, "
            f"and the worst element is off by {element:.2g} of the RMS"
        )


class Contender(NamedTuple):
    call: Callable[[int], torch.Tensor]
    """Takes the index of the copy of the weights to use."""
    expected: torch.Tensor
    plan: str = ""


class Heat(NamedTuple):
    """Those who race on one shape."""

    contenders: Mapping[str, Contender]
    copies: int


@dataclass
class Referee:
    """A contender that refuses or is wrong gets no time, and the others go on, so that one run
    shows every fault. `finish` then fails."""

    device: torch.device
    device_name: str
    rounds: int
    round_us: float
    faults: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, name: str, case: object) -> Iterator[None]:
        """Records an exception as a fault of `name`, and suppresses it."""
        try:
            yield
        except Exception as error:
            print(f"error: {name} at {case}: {type(error).__name__}: {error}", file=sys.stderr)
            self.faults.append(name)
            # This raises if the device has faulted, after which nobody can run.
            torch.cuda.synchronize()

    def time(self, calls: Mapping[str, timing.Call], copies: int) -> dict[str, float]:
        return timing.race(calls, copies, self.rounds, self.round_us)

    def race(self, case: Case, heat: Heat) -> dict[str, float]:
        """The times of the contenders whose results are right."""
        calls = {}
        for name, contender in heat.contenders.items():
            with self.attempt(name, f"{case} {contender.plan}".rstrip()):
                check(contender.call(0), contender.expected)
                calls[name] = contender.call
        return self.time(calls, heat.copies)

    def series(
        self, name: str, cases: Sequence[AnyCase], prepare: Callable[[AnyCase, torch.device], Heat]
    ) -> TimesFile[AnyCase]:
        """Races each case in turn, into the CSV file `name`."""
        results: TimesFile[AnyCase] = TimesFile(name, self.device_name)
        for case in with_progress(cases):
            heat = prepare(case, self.device)
            plans = {name: contender.plan for name, contender in heat.contenders.items()}
            results.add(case, self.race(case, heat), plans)
        return results

    def finish(self) -> None:
        if self.faults:
            names = ", ".join(dict.fromkeys(self.faults))
            sys.exit(f"error: these figures are incomplete, for faults of {names}")


def with_progress(cases: Sequence[AnyCase]) -> Iterator[AnyCase]:
    for done, case in enumerate(cases):
        if sys.stderr.isatty():
            print(f"{done}/{len(cases)} {case!s:32}", end="\r", file=sys.stderr)
        yield case
