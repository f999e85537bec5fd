"""Mixture-of-experts layers, for serving and for training."""

__all__: list[str] = []
