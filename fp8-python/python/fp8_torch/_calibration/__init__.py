"""Calibration: static scales, compensated rounding, 2:4 pruning, and training that keeps it."""
