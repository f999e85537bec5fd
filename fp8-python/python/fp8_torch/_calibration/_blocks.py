"""Runs one block of a model at a time, without knowing how the model joins its blocks.

To reach a block, the model's own `forward` runs again, while each earlier block only returns the
output that it gave before. So masks, positions and an encoder's states all arrive as the model
passes them, at the cost of repeating the little that lies between the blocks.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Wrapper = Callable[..., Any]
"""Stands in for a `forward`. It gets the module, that `forward`, and the arguments."""

_LISTS = (nn.ModuleList, nn.Sequential)
_TOLERANCE = 0.03
"""The relative difference allowed between two runs, since some kernels add in any order."""


class Stop(Exception):
    """Ends a run of the model early, with the current block's output if there is one."""

    def __init__(self, output: Any = None) -> None:
        self.output = output


@dataclass(frozen=True)
class _OnHost:
    values: Tensor
    device: torch.device

    def restore(self) -> Tensor:
        return self.values.to(self.device, copy=True)


@dataclass
class Progress:
    """How far one batch has come through one version of the model."""

    batch: Any
    outputs: dict[nn.Module, tuple[nn.Module, Any]] = field(default_factory=dict)
    """For each block that it has passed, the block whose output stands in for its own, and that
    output. Within a list of blocks only the latest matters, so only that one is kept."""

    def tokens(self, values: Tensor) -> Tensor:
        """`values` with a row for each token, less those that the batch masks as padding."""
        rows = values.reshape(-1, values.shape[-1])
        mask = self.batch.get("attention_mask") if isinstance(self.batch, Mapping) else None
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel() == len(rows):
            return rows if mask.all() else rows[mask.flatten().bool().to(rows.device)]
        return rows


class Replay:
    """A model, divided into blocks by watching it run one batch.

    Attributes:
        entry: The device that the batches go to.
        blocks: In the order in which they run. Those that the batch did not reach come first, as a
            vision tower would.
        calls: The calls of the layers in that run, each with a number for its input. Successive
            calls with the very same tensor have the same number.
    """

    def __init__(
        self, model: nn.Module, layers: Collection[nn.Module], device: torch.device | None
    ) -> None:
        self.model, self.layers, self.device = model, layers, device
        self.entry = device or next(model.parameters()).device
        self.lists = dict(_find_blocks(model, set(layers)))
        self.blocks = list(self.lists)
        self.calls: list[tuple[nn.Module, int]] = []

    @contextlib.contextmanager
    def started(self, batch: Any) -> Iterator[None]:
        """Puts the model in `eval()`, and what lies outside its blocks on the device."""
        inside = {module for block in self.blocks for module in block.modules()}
        outside = [module for module in self.model.modules() if module not in inside]
        with contextlib.ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
            # The fast path of PyTorch's transformer would not call its linear layers.
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.enter_context(torch.no_grad())
            stack.enter_context(_moved(outside, self.device))
            self._divide(batch)
            yield

    def on_device(self, block: nn.Module) -> contextlib.AbstractContextManager[None]:
        return _moved(list(block.modules()), self.device)

    def run(self, progress: Progress, block: nn.Module | None = None) -> Any:
        """The output of `block`, or None if the batch misses it. With no block, the model's."""
        earlier = set(self.blocks[: self.blocks.index(block)] if block is not None else self.blocks)
        restored: dict[tuple[nn.Module, bool], Any] = {}

        def visit(module: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            if module is block:
                raise Stop(forward(*args, **kwargs))
            if module not in earlier:
                raise Stop
            if module not in progress.outputs:
                with self.on_device(module):
                    return forward(*args, **kwargs)
            # The model may change an output in place, so the one that counts gets its own copy.
            source, output = progress.outputs[module]
            if (key := (source, source is module)) not in restored:
                restored[key] = tree_map_only(_OnHost, _OnHost.restore, output)
            return restored[key]

        try:
            with wrapped(self.blocks, visit):
                output = self._call(progress.batch)
        except Stop as stop:
            return stop.output
        return output if block is None else None

    def advance(self, progress: Progress, block: nn.Module) -> None:
        """Runs `block`, and keeps its output in the host's memory."""
        if (output := self.run(progress, block)) is None:
            return
        kept = tree_map_only(Tensor, lambda tensor: _OnHost(tensor.cpu(), tensor.device), output)
        for other in [*progress.outputs, block]:
            if self.lists[other] is self.lists[block]:
                progress.outputs[other] = block, kept

    def _call(self, batch: Any) -> Any:
        is_named = isinstance(batch, Mapping)
        # A copy, since a model may also change its input in place.
        batch = dict(batch) if is_named else batch
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(self.entry, copy=True), batch)
        args, kwargs = ((), batch) if is_named else (batch, {})
        if self._has_cache:
            kwargs["use_cache"] = False
        return self.model(*((args,) if isinstance(args, Tensor) else args), **kwargs)

    @functools.cached_property
    def _has_cache(self) -> bool:
        """Whether it is a model of transformers that would keep every block's keys and values."""
        is_named = "use_cache" in inspect.signature(self.model.forward).parameters
        return is_named or hasattr(getattr(self.model, "config", None), "use_cache")

    def _divide(self, batch: Any) -> None:
        """Chooses the cheapest division into blocks that still gives the model's own output."""
        order, expected = self._trace(batch)
        self.blocks = [block for block in self.blocks if block not in order] + order
        if len(set(order)) == len(order):
            for lists in (self.lists, {block: block for block in self.blocks}):
                self.lists = lists
                if self._reproduces(batch, order, expected):
                    return
        warnings.warn(
            "calibrate: the model's blocks share state or run more than once, so it is calibrated "
            "as one block, which must fit in the device's memory",
            stacklevel=5,
        )
        self.blocks, self.lists = [self.model], {self.model: self.model}

    def _trace(self, batch: Any) -> tuple[list[nn.Module], Any]:
        order: list[nn.Module] = []
        previous = None

        def visit(module: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            order.append(module)
            with self.on_device(module):
                return forward(*args, **kwargs)

        def note(module: nn.Module, forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal previous
            input = [*args, *kwargs.values()][0]
            self.calls.append((module, self.calls[-1][1] if input is previous else len(self.calls)))
            previous = input
            return forward(*args, **kwargs)

        with wrapped(self.layers, note), wrapped(self.blocks, visit):
            return order, self._call(batch)

    def _reproduces(self, batch: Any, order: list[nn.Module], expected: Any) -> bool:
        progress = Progress(batch)
        try:
            for block in order:
                with self.on_device(block):
                    self.advance(progress, block)
            pairs = list(zip(floats(self.run(progress)), floats(expected), strict=True))
            errors = [((a.float() - b).norm(), b.float().norm()) for a, b in pairs]
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception:
            # The same batch has just run whole, so it is the division that the model cannot take.
            return False
        # NaN passes, to be reported with the name of the first layer that it reaches.
        return not any(error > _TOLERANCE * norm for error, norm in errors)


def floats(tree: Any) -> list[Tensor]:
    """The floating-point tensors in nested tuples, lists and dictionaries."""
    leaves = tree_leaves(dict(tree) if isinstance(tree, Mapping) else tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


@contextlib.contextmanager
def wrapped(modules: Iterable[nn.Module], wrapper: Wrapper) -> Iterator[None]:
    """Sends each module's calls through `wrapper`. The module's hooks run around it as before."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            attributes = vars(module)
            if "forward" in attributes:
                stack.callback(attributes.update, forward=attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward")
            attributes["forward"] = functools.partial(wrapper, module, module.forward)
        yield


@contextlib.contextmanager
def _moved(modules: list[nn.Module], device: torch.device | None) -> Iterator[None]:
    """Moves the modules' own tensors to `device`, and afterwards back to where each was."""

    def move(module: nn.Module, to: torch.device) -> None:
        module._apply(lambda tensor: tensor.to(to), recurse=False)

    homes = {
        module: tensor.device
        for module in modules
        for tensor in (*module.buffers(recurse=False), *module.parameters(recurse=False))
    }
    with contextlib.ExitStack() as stack:
        if device is not None:
            for module, home in homes.items():
                stack.callback(move, module, home)
                move(module, device)
        yield


def _find_blocks(
    module: nn.Module, layers: set[nn.Module]
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each member of an outermost list, with that list, and each other layer, with itself."""
    if module in layers:
        yield module, module
        return
    for child in module.children():
        is_member = isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList)
        if is_member and next(child.parameters(), None) is not None:
            yield child, module
        else:
            yield from _find_blocks(child, layers)
