"""Humming's weight-only and grouped GEMMs. It is one of vLLM's back ends, and compiles a kernel at
its first call."""

import importlib
import json
from collections.abc import Callable
from typing import Any

import torch

from operands import BF16, cold

MODULE = "humming"


class Layer:
    """Cold copies of an N×K weight of E4M3 with a scale for each row, in Humming's layout."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, copies: int) -> None:
        self._layer = _load(codes, scales.to(BF16), {"dtype": "float8e4m3"})
        self._weights = [
            torch.nn.Parameter(weight, requires_grad=False)
            for weight in cold(self._layer.weight.data, copies)
        ]

    def bind(self, x: torch.Tensor) -> Callable[[int], torch.Tensor]:
        choice = _default_choice(self._layer, len(x))

        def call(index: int) -> torch.Tensor:
            self._layer.weight = self._weights[index]
            result: torch.Tensor = self._layer(x, tuning_config=choice)
            return result

        return call


class Experts:
    """An E×N×K stack in 128×128 blocks, for rows in 1×128 blocks that are sorted by expert."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        blocks = {"dtype": "float8e4m3", "group_size": 128}
        self._layer = _load(
            codes, scales, blocks | {"group_size_n": 128}, blocks, num_experts=len(codes)
        )

    def bind(self, offs: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """Gives the GEMM of codes and their scales, for groups that end at `offs`."""
        layout = {"gemm_type": "grouped_contiguous"}
        options = {
            "expert_layout": torch.nn.functional.pad(offs, (1, 0)).long(),
            "compute_config": json.dumps(layout),
            "tuning_config": _default_choice(self._layer, int(offs[-1]), **layout),
        }
        return lambda codes, scales: self._layer(codes, input_scale=scales, **options)


def _load(codes: torch.Tensor, scales: torch.Tensor, *configs: object, **options: object) -> Any:
    layer_type = importlib.import_module(MODULE + ".layer").HummingLayer
    with codes.device:
        layer = layer_type(*codes.shape[-2:], *configs, torch_dtype=BF16, **options)
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer


def _default_choice(layer: Any, rows: int, **options: object) -> str:
    """The kernel that Humming would choose. Unless it is named, the first call compiles those of
    every M."""
    heuristic = importlib.import_module(MODULE + ".tune").get_heuristics_config
    return json.dumps(heuristic(layer.humming_config, shape_m=rows, **options))
