"""Mixture-of-experts layers, for serving and for training."""
