"""Calibration: better codes, static scales and 2:4 pruning from real activations."""

__all__: list[str] = []
