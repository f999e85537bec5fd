"""The passes of the batches through one block, in the original model and in the converted one."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._experts._modules import is_experts
from ._blocks import Progress, Replay, Stop, Wrapper, wrapped
from ._groups import Converted, ExpertGroup, Group, LinearGroup, Plan
from ._report import Divergence, LayerReport, Sqnr

MOST_STAGES = 8
"""Each stage of a block costs a pass, so a block with more groups takes several at once."""


class Passes:
    """Carries each batch through both models. The original exists only as its activations, so a
    block is measured and passed by both before its layers are replaced."""

    def __init__(
        self,
        replay: Replay,
        plans: Mapping[nn.Module, Plan],
        batches: list[Any],
        eval_batches: list[Any] | None,
    ) -> None:
        self.replay, self.plans = replay, plans
        needs_data = any(plan.compensate or plan.static for plan in plans.values())
        self.measured = [(Progress(batch), Progress(batch)) for batch in eval_batches or batches]
        self.unmeasured = [
            (Progress(batch), Progress(batch)) for batch in batches if eval_batches and needs_data
        ]
        self.fitted = (self.unmeasured or self.measured) if needs_data else []

    def convert(self, block: nn.Module) -> dict[nn.Module, tuple[nn.Module, LayerReport]]:
        """Makes and measures a frozen layer for each of the block's, which it leaves unchanged."""
        converted: dict[nn.Module, Converted] = {}
        with self.replay.on_device(block):
            for stage in _stages(self.replay, self.plans, block):
                self._observe(block, stage, converted)
                for group in stage:
                    converted |= group.convert()
            for original, new in self.unmeasured:
                self.replay.advance(original, block)
                with _in_place_of_originals(converted):
                    self.replay.advance(new, block)
            own, total = self._measure(block, converted)
        results = {}
        for layer, (frozen, _, note) in converted.items():
            plan, ratios = self.plans[layer], (own[layer].decibels(), total[layer].decibels())
            results[layer] = frozen, LayerReport(plan.name, plan.scheme, *ratios, note)
        return results

    def compare_outputs(self) -> Divergence:
        """Runs the rest of both models, once every block is passed."""
        divergence = Divergence()
        for original, new in self.measured:
            divergence.add(new, self.replay.run(new), self.replay.run(original))
        return divergence

    def _observe(
        self, block: nn.Module, stage: list[Group], converted: Mapping[nn.Module, Converted]
    ) -> None:
        leaders = {group.leader: group for group in stage}
        for index, (original, new) in enumerate(self.fitted):
            with _in_place_of_originals(converted):
                calls = self._inputs(new, block, leaders)
            paired = [leader for leader in calls if leaders[leader].needs_original]
            original_calls = self._inputs(original, block, paired) if paired else {}
            for leader, inputs in calls.items():
                originals = original_calls.get(leader, [])
                for arguments in (*inputs, *originals):
                    _check_finite(self.plans[leader].name, index, arguments[0])
                twins = originals if len(originals) == len(inputs) else [None] * len(inputs)
                for arguments, twin in zip(inputs, twins, strict=True):
                    if arguments[0].numel():
                        leaders[leader].observe(arguments, twin)

    def _inputs(
        self, progress: Progress, block: nn.Module, layers: Collection[nn.Module]
    ) -> dict[nn.Module, list[list[Tensor]]]:
        """The arguments of each call of each of `layers`, with a row for each token."""
        calls = defaultdict(list)
        stops_early = len(layers) == 1 and sum(it in layers for it, _ in self.replay.calls) == 1

        def record(layer: nn.Module, forward: Wrapper, /, *args: Tensor, **kwargs: Tensor) -> Any:
            arguments = [progress.tokens(tensor) for tensor in (*args, *kwargs.values())]
            calls[layer].append(arguments if stops_early else [it.clone() for it in arguments])
            if stops_early:
                raise Stop
            return forward(*args, **kwargs)

        with wrapped(layers, record):
            self.replay.run(progress, block)
        return calls

    def _measure(
        self, block: nn.Module, converted: Mapping[nn.Module, Converted]
    ) -> tuple[dict[nn.Module, Sqnr], dict[nn.Module, Sqnr]]:
        """Passes the measured batches, and returns each layer's own and total error on them."""
        own, total = ({layer: Sqnr() for layer in converted} for _ in range(2))
        expected: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def record(layer: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            expected[layer].append(original.tokens(output).clone())
            return output

        def compare(layer: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            frozen, unrounded, _ = converted[layer]
            arguments = *args, *kwargs.values()
            output = frozen(*arguments)
            rows = new.tokens(output)
            own[layer].add(rows, new.tokens((unrounded or forward)(*arguments)))
            if expected[layer] and (twin := expected[layer].pop(0)).shape == rows.shape:
                total[layer].add(rows, twin)
            return output

        for original, new in self.measured:
            expected.clear()
            with wrapped(converted, record):
                self.replay.advance(original, block)
            with wrapped(converted, compare):
                self.replay.advance(new, block)
        return own, total


def survey(
    replay: Replay, plans: Mapping[nn.Module, Plan], batches: list[Any], show: bool
) -> list[nn.Module]:
    """The layers, from the one whose output suffers most when it alone is converted plainly."""
    errors = {layer: Sqnr() for layer in plans}
    originals = [Progress(batch) for batch in batches]

    def compare(layer: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        output, frozen = forward(*args, **kwargs), converted[layer].frozen
        errors[layer].add(*map(original.tokens, (frozen(*args, *kwargs.values()), output)))
        return output

    for block in each_block(replay, "Ranking layers", show):
        with replay.on_device(block):
            converted: dict[nn.Module, Converted] = {}
            for group in itertools.chain(*_stages(replay, plans, block)):
                converted |= group.convert()
            with wrapped(converted, compare):
                for original in originals:
                    replay.advance(original, block)
    ratios = {layer: error.decibels() for layer, error in errors.items()}
    return sorted(ratios, key=lambda layer: math.inf if (dB := ratios[layer]) is None else dB)


def each_block(replay: Replay, title: str, show: bool) -> Iterable[nn.Module]:
    # Importing it would slow the start of every program that never calibrates.
    from tqdm.auto import tqdm

    blocks: Iterable[nn.Module] = tqdm(replay.blocks, title, unit="block", disable=not show)
    return blocks


def _stages(replay: Replay, plans: Mapping[nn.Module, Plan], block: nn.Module) -> list[list[Group]]:
    """The block's layers, grouped by their input, in the order in which to convert them."""
    inputs: dict[nn.Module, list[int]] = defaultdict(list)
    for layer, input in replay.calls:
        inputs[layer].append(input)
    layers = [layer for layer in block.modules() if layer in plans]
    members: dict[Any, dict[nn.Module, Plan]] = defaultdict(dict)
    for layer in sorted(layers, key=lambda layer: min(inputs[layer], default=math.inf)):
        is_alone = is_experts(layer) or not inputs[layer]
        members[layer if is_alone else tuple(inputs[layer])][layer] = plans[layer]
    groups: list[Group] = [
        ExpertGroup(key, group[key]) if key in group and is_experts(key) else LinearGroup(group)
        for key, group in members.items()
    ]
    size = math.ceil(len(groups) / MOST_STAGES) or 1
    return [groups[start : start + size] for start in range(0, len(groups), size)]


def _in_place_of_originals(
    converted: Mapping[nn.Module, Converted],
) -> contextlib.AbstractContextManager[None]:
    def call(layer: nn.Module, _: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return converted[layer].frozen(*args, *kwargs.values())

    return wrapped(converted, call)


def _check_finite(name: str, index: int, input: Tensor) -> None:
    if input.numel() and not torch.stack(input.aminmax()).isfinite().all():
        raise ValueError(
            f"calibrate: the input of layer {name!r} must be finite, but in batch {index} of "
            "`batches` it holds NaN or an infinity; leave that batch out, or if the model is in "
            "f16, load it in bf16. The blocks before that layer are converted"
        )
