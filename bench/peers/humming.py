"""Humming's weight-only GEMM, one of vLLM's back ends. It compiles a kernel at its first call."""

import importlib
import json
from collections.abc import Callable

import torch

from operands import BF16, cold

MODULE = "humming"


class Layer:
    """Cold copies of an N×K weight of E4M3 with a scale for each row, in Humming's layout."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, copies: int) -> None:
        layer_type = importlib.import_module(MODULE + ".layer").HummingLayer
        with codes.device:
            self._layer = layer_type(*codes.shape, {"dtype": "float8e4m3"}, torch_dtype=BF16)
        self._layer.load_from_tensors(
            {"weight": codes.view(torch.int32), "weight_scale": scales.to(BF16)}
        )
        self._layer.transform()
        self._weights = [
            torch.nn.Parameter(weight, requires_grad=False)
            for weight in cold(self._layer.weight.data, copies)
        ]

    def bind(self, x: torch.Tensor) -> Callable[[int], torch.Tensor]:
        # This is the choice that Humming makes by default. Unless it is named, the first call
        # compiles the kernels of every M.
        heuristic = importlib.import_module(MODULE + ".tune").get_heuristics_config
        choice = json.dumps(heuristic(self._layer.humming_config, shape_m=len(x)))

        def call(index: int) -> torch.Tensor:
            self._layer.weight = self._weights[index]
            result: torch.Tensor = self._layer(x, tuning_config=choice)
            return result

        return call
