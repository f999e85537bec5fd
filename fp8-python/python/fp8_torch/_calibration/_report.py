"""What a calibration cost in accuracy."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._blocks import Progress, floats

_WORST_SHOWN = 10
_TOKENS_AT_ONCE = 256
"""Bounds the f32 copies of the logits, which have a value for each word of the vocabulary."""


@dataclass(frozen=True)
class LayerReport:
    """One converted layer. An SQNR is in dB, and None if no measured token gave any output."""

    name: str
    scheme: str
    sqnr: float | None
    """Of the layer's own error: against its weight before rounding, on the same real inputs."""
    total_sqnr: float | None
    """Against the same layer's output in the original model, so with every earlier error in it."""
    note: str
    """What was done differently for this layer, and why. Usually empty."""


@dataclass(frozen=True, repr=False)
class CalibrationReport:
    """What `calibrate` did, and how far the model now is from the original.

    It prints as a table of the worst layers. The model's figures are means over the measured
    tokens, and None if its output has no logits, or for the losses, no `loss`.
    """

    layers: list[LayerReport]
    left: dict[str, str]
    """The reason for each layer that was not converted."""
    tokens: int = 0
    kl_divergence: float | None = None
    """From the original model's distribution to the new one, in nats."""
    top_token_agreement: float | None = None
    """The share of the tokens at which both models rank the same token first."""
    loss: float | None = None
    original_loss: float | None = None

    def worst(self, count: int | None = None) -> list[LayerReport]:
        """The layers with the lowest SQNR of their own, after any that were not measured."""
        return sorted(self.layers, key=lambda it: -math.inf if it.sqnr is None else it.sqnr)[:count]

    def table(self, count: int | None = None) -> str:
        """The `count` worst layers, or all of them, in Markdown that lines up in a terminal."""
        rows = [["layer", "scheme", "own SQNR, dB", "total SQNR, dB", "note"]]
        for layer in self.worst(count):
            ratios = ["" if dB is None else f"{dB:.1f}" for dB in (layer.sqnr, layer.total_sqnr)]
            rows.append([layer.name, layer.scheme, *ratios, layer.note])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def to_json(self) -> str:
        """Every field, with the layers in the order in which they run."""
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        lines = [f"Converted {len(self.layers)} layers, and left {len(self.left)}."]
        if self.kl_divergence is not None:
            lines.append(
                f"On {self.tokens} tokens, the KL divergence is {self.kl_divergence:.4f}, and the "
                f"top token agrees in {self.top_token_agreement:.1%}."
            )
        if self.loss is not None:
            lines.append(f"The loss went from {self.original_loss:.4f} to {self.loss:.4f}.")
        return "\n".join([*lines, "", self.table(_WORST_SHOWN)])


class Sqnr:
    """The ratio of signal to noise, summed over batches."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        self.signal += float(expected.float().square().sum())
        self.noise += float((actual.float() - expected).square_().sum())

    def decibels(self) -> float | None:
        if not (0 < self.signal < math.inf and self.noise < math.inf):
            return None
        # An exact result counts as f32's precision, since JSON has no infinity.
        return 10 * math.log10(self.signal / max(self.noise, self.signal * 2.0**-48))


class Divergence:
    """Compares the outputs of two whole models, batch by batch."""

    def __init__(self) -> None:
        self.tokens = 0
        self.sums: dict[str, float] = {}

    def add(self, progress: Progress, output: Any, original: Any) -> None:
        logits, original_logits = _logits(output), _logits(original)
        if logits is None or original_logits is None or logits.shape != original_logits.shape:
            return
        rows, original_rows = progress.tokens(logits), progress.tokens(original_logits)
        self.tokens += len(rows)
        for q, p in zip(*(it.split(_TOKENS_AT_ONCE) for it in (rows, original_rows)), strict=True):
            q, p = (functional.log_softmax(it, 1, dtype=torch.float32) for it in (q, p))
            # A word that the original rules out, with a logit of −∞, adds nothing.
            self._add("kl_divergence", (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum())
            self._add("top_token_agreement", (q.argmax(1) == p.argmax(1)).sum())
        if getattr(output, "loss", None) is not None:
            self._add("loss", output.loss * len(rows))
            self._add("original_loss", original.loss * len(rows))

    def figures(self) -> dict[str, Any]:
        """The fields of the report."""
        means = {name: total / self.tokens for name, total in self.sums.items() if self.tokens}
        if not all(map(math.isfinite, means.values())):
            raise ValueError(
                "calibrate: the model is converted, but its output or the original's holds NaN or "
                f"an infinity on the measured batches, which gives {means}"
            )
        return {"tokens": self.tokens, **means}

    def _add(self, name: str, value: Tensor) -> None:
        self.sums[name] = self.sums.get(name, 0) + float(value)


def _logits(output: Any) -> Tensor | None:
    """An output with names must call them `logits`. Of any other, they are the first array."""
    if isinstance(output, Mapping):
        return output.get("logits")
    return next((tensor for tensor in floats(output) if tensor.dim()), None)
