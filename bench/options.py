"""Types of command-line options."""

import argparse
from collections.abc import Callable, Mapping


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but it is {text}")
    return int(text)


def renamed(new_names: Mapping[str, str]) -> Callable[[str], str]:
    """Also accepts the names that values had in an earlier release."""
    return lambda text: new_names.get(text, text)
