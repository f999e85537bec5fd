"""The scope inside which a weight is quantized only once."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

Codes = TypeVar("Codes")

# The whole process shares these, since autograd runs backward passes on threads of its own.
is_open = False
_scopes = 0
_lock = threading.Lock()
# A storage stands for its weights. An address would not, since FSDP frees and reuses memory.
_codes: "weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[int, Any]]]" = (
    weakref.WeakKeyDictionary()
)


@contextlib.contextmanager
def keep_weight_codes() -> Iterator[None]:
    """Keeps each weight's FP8 codes, for later micro-batches and for recomputation.

        with fp8_torch.keep_weight_codes():
            for batch in micro_batches:
                model(batch).loss.backward()
        optimizer.step()

    The results have the same bits, and the codes take two bytes for each value of a weight. Leaving
    the block drops them, and so does the step of any `torch.optim.Optimizer`. Do not write to a
    weight in any other way inside the block. It holds for every thread.
    """
    _count_scopes(1)
    hook = register_optimizer_step_post_hook(lambda *_: _codes.clear())
    try:
        yield
    finally:
        hook.remove()
        _count_scopes(-1)


def _count_scopes(change: int) -> None:
    global _scopes, is_open
    with _lock:
        _scopes += change
        is_open = _scopes > 0
        if change < 0:
            _codes.clear()


def kept(weight: Tensor, key: Hashable, make: Callable[[], Codes]) -> Codes:
    """`make()`, or inside the scope what that gave before for this weight and `key`.

    `weight` is a real tensor that shares a parameter's memory, so under `torch.compile` this is
    called from inside an op.
    """
    # A graph would replay the codes of this step for ever.
    if not is_open or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return make()
    known = _codes.setdefault(weight.untyped_storage(), {})
    key = key, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype
    # The version catches `load_state_dict` and the like. Fused optimizers leave it as it was.
    version = 0 if weight.is_inference() else weight._version
    if key not in known or known[key][0] != version:
        known[key] = version, make()
    codes: Codes = known[key][1]
    return codes
