"""The conversion of a model for inference, guided by data."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._serving._convert import finish, replace_
from .._serving._find import Filter, find_experts, find_layers
from .._serving._schemes import SchemeName, as_scheme
from .._serving._weights import check_layer
from ._blocks import Replay, floats
from ._groups import Plan
from ._passes import Passes, each_block, survey
from ._report import CalibrationReport, LayerReport

KEPT = "it is among the worst layers"


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    scheme: SchemeName = "row",
    filter: Filter | None = None,
    *,
    static: bool = False,
    compensate: bool = True,
    keep_worst: int = 0,
    eval_batches: Iterable[Any] | None = None,
    device: torch.device | str | None = None,
    fuse: bool = True,
    progress: bool = True,
) -> CalibrationReport:
    """Converts `model` in place as `quantize_` does, with codes that are fitted to your data.

        print(fp8_torch.calibrate(model, token_ids.split(1)))

    It goes block by block, and fits each layer to the inputs that the converted layers before it
    give. After a failure each layer is as it was or wholly converted, and a second call finishes
    the job. A layer that cannot be fitted is rounded plainly, with a warning.

    Args:
        model: The unquantized model.
        batches: Its inputs. Each is a tensor, a tuple of arguments, or a dictionary of keyword
            arguments. Tokens that an `attention_mask` there marks as padding do not count.
        scheme: As for `quantize_`. "sparse" also prunes the weights to 2:4.
        filter: As for `quantize_`.
        static: Give each layer's input one fixed scale, from the largest value seen.
        compensate: Make up for each rounding error with the other weights. If False, round to
            nearest and prune by magnitude, which leaves only the static scales and the report.
        keep_worst: How many layers to leave as they are, or under "sparse" to leave dense in FP8.
            A first pass finds those whose outputs plain rounding or pruning harms most.
        eval_batches: Other inputs, to measure the report on. By default it is measured on
            `batches`, which flatters it. With `labels` in them, it also has the loss.
        device: Where to compute. The blocks move there one at a time, and back. By default the
            model computes where it is.
        fuse: As for `quantize_`.
        progress: Show a progress bar.

    Raises:
        ValueError: There are no batches, the options do not go together, or a weight, a batch or a
            layer's input is not finite.
    """
    _check_options(model, scheme, static, keep_worst)
    batches = _as_list("batches", batches)
    eval_batches = None if eval_batches is None else _as_list("eval_batches", eval_batches)
    layers, left = find_layers(model, filter)
    stacks, left_stacks = find_experts(model, scheme, filter)
    layers, left = layers | stacks, left | left_stacks
    for name, layer in layers.items():
        check_layer("calibrate", name, layer)
    if not layers:
        finish("calibrate", model, [], left, fuse)
        return CalibrationReport([], left)
    if keep_worst >= len(layers):
        raise ValueError(
            f"calibrate: `keep_worst` must be less than the {len(layers)} layers to convert, but "
            f"it is {keep_worst}"
        )
    tied = _tied(layers.values())
    plans = {
        layer: Plan(name, scheme, compensate, static, layer in tied)
        for name, layer in layers.items()
    }

    replay = Replay(model, list(plans), None if device is None else torch.device(device))
    reports: list[LayerReport] = []
    kept = {}
    with replay.started(batches[0]):
        for layer in survey(replay, plans, batches, progress)[:keep_worst] if keep_worst else []:
            if scheme == "sparse":
                plans[layer] = replace(plans[layer], scheme="row")
            else:
                kept[plans.pop(layer).name] = KEPT
        passes = Passes(replay, plans, batches, eval_batches)
        for block in each_block(replay, "Calibrating", progress):
            for layer, (frozen, report) in passes.convert(block).items():
                replace_(model, report.name, frozen.to(next(layer.parameters()).device))
                reports.append(report)
        divergence = passes.compare_outputs()
    finish("calibrate", model, [report.name for report in reports], left, fuse)
    _warn_of_fallbacks(reports)
    return CalibrationReport(reports, left | kept, **divergence.figures())


def _check_options(model: nn.Module, scheme: str, static: bool, keep_worst: int) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"calibrate: `model` must be a module, but it is a {type(model).__name__}")
    if as_scheme("calibrate", scheme).activations not in ("row", "tensor") and static:
        raise ValueError(
            "calibrate: `static` goes with the schemes 'row', 'tensor' and 'sparse', but `scheme` "
            f"is {scheme!r}"
        )
    if not isinstance(keep_worst, int) or keep_worst < 0:
        raise ValueError(
            f"calibrate: `keep_worst` must be a count of layers, but it is {keep_worst!r}; to "
            "leave layers by name, use `filter`"
        )


def _as_list(argument: str, batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(
            f"calibrate: `{argument}` must be a series of batches, but it is one "
            f"{type(batches).__name__}; put it in a list, or split a tensor with `.split(1)`"
        )
    batches = list(batches)
    if not batches:
        raise ValueError(
            f"calibrate: `{argument}` must have at least one batch, but it is empty; to convert a "
            "model without data, use `quantize_`"
        )
    for index, batch in enumerate(batches):
        subject = f"calibrate: batch {index} of `{argument}`"
        values = list(batch.values()) if isinstance(batch, Mapping) else batch
        values = values if isinstance(values, list | tuple) else [values]
        if not any(isinstance(value, Tensor) and value.numel() for value in values):
            raise ValueError(
                f"{subject} must be a tensor with values, or a tuple or dictionary with one, but "
                f"it is {batch!r:.60}; tokenize text with `return_tensors='pt'`"
            )
        # A mask may rightly hold infinities. Others are caught at the first layer they reach.
        if any(tensor.isnan().any() for tensor in floats(batch)):
            raise ValueError(f"{subject} holds NaN; leave it out")
    return batches


def _tied(layers: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers that share their weight with another."""
    holders = defaultdict(list)
    for layer in layers:
        holders[id(next(layer.parameters()))].append(layer)
    return {layer for group in holders.values() if len(group) > 1 for layer in group}


def _warn_of_fallbacks(reports: list[LayerReport]) -> None:
    if notes := [report for report in reports if report.note]:
        warnings.warn(
            f"calibrate: {len(notes)} of {len(reports)} layers could not be calibrated in full, "
            f"such as {notes[0].name!r} ({notes[0].note}). The report has a note for each",
            stacklevel=3,
        )
