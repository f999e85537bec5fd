"""Inference modules, and the conversion of a model to them."""

__all__: list[str] = []
