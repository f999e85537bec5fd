"""Calibration: static scales, compensated rounding, 2:4 pruning, and training that keeps it."""

from .convert import calibrate
from .report import CalibrationReport
from .training import SparseFloat8Linear, convert_to_sparse_training

__all__ = ["CalibrationReport", "SparseFloat8Linear", "calibrate", "convert_to_sparse_training"]
