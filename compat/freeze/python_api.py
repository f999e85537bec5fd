"""Writes the signatures of the `fp8_torch` that Python imports to python/signatures.json."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path
from typing import Any, TypedDict

import fp8_torch

LISTING = Path(__file__).resolve().parents[1] / "python/signatures.json"


class Signature(TypedDict):
    """A compatible change allows more, and requires no more."""

    allows: list[str]
    requires: list[str]


def choices(annotation: Any) -> list[str]:
    """The strings that an annotation names with `Literal`."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def signature(function: Any) -> Signature:
    allows, requires = [], []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind != parameter.KEYWORD_ONLY:
            allows.append(f"{name} at position {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            allows.append(f"{name} by keyword")
        if parameter.default is parameter.empty:
            requires.append(name)
        else:
            allows.append(f"{name} left out, for {parameter.default!r}")
        allows += [f"{name} = {choice!r}" for choice in choices(parameter.annotation)]
    return {"allows": allows, "requires": requires}


def describe() -> dict[str, Signature]:
    api = {}
    for name in fp8_torch.__all__:
        value = getattr(fp8_torch, name)
        if inspect.isclass(value):
            api[name] = signature(value)
            api[name]["allows"] += [f"use as {base.__name__}" for base in value.__mro__[1:-1]]
            if dataclasses.is_dataclass(value):
                api[name]["allows"] += [
                    f"field {field.name}" for field in dataclasses.fields(value)
                ]
            for member in vars(value):
                if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                    api[f"{name}.{member}"] = signature(getattr(value, member))
        elif inspect.isroutine(value):
            api[name] = signature(value)
        else:
            api[name] = {"allows": choices(value), "requires": []}
    return api


if __name__ == "__main__":
    LISTING.write_text(json.dumps(describe(), indent=1) + "\n")
