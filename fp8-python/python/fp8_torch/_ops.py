"""Registers the native functions with `torch.library`, and calls them the cheapest way that works.

Each op is `torch.ops.fp8.NAME`, which returns new tensors, and `torch.ops.fp8.NAME_into`, which
writes to its first arguments. A native function has the signature of the second.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils.flop_counter import register_flop_formula

from . import _native
from ._autograd import Gradient, guard, refuse_transforms, transforms_are_active
from ._errors import OutOfMemoryError

Result = TypeVar("Result", bound=Tensor | tuple[Tensor | None, ...])

_library = torch.library.Library("fp8", "DEF")
PLAIN = frozenset([Tensor, Parameter])
_PLAIN_OR_NONE = PLAIN | {type(None)}
autocast_is_on = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing
_any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad


def check_tensor(op: str, name: str, argument: object) -> None:
    if not isinstance(argument, Tensor):
        raise TypeError(f"{op}: `{name}` must be a tensor, but it is a {type(argument).__name__}")


def needs_gradient(*arguments: object) -> bool:
    if is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def output_dtype(input: Tensor) -> torch.dtype:
    """That of autocast, or else the input's. Quantizing reads any dtype, so nothing is cast."""
    if autocast_is_on() and torch.is_autocast_enabled(device := "cuda" if input.is_cuda else "cpu"):
        return torch.get_autocast_dtype(device)
    return input.dtype


def _is_intercepted() -> bool:
    """Whether a mode, a tracer, `torch.func` or forward-mode AD has to see each op."""
    return bool(
        _dispatch_modes()
        or _jit_is_tracing()
        or transforms_are_active()
        or forward_ad._current_level >= 0
    )


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors, and nothing traces or intercepts the ops on them."""
    if is_dynamo_compiling() or _is_intercepted():
        return False
    for tensor in tensors:  # noqa: SIM110, since a generator costs more than the checks.
        if type(tensor) not in PLAIN or tensor.is_meta:
            return False
    return True


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, at less cost to the host. `shape` is a tuple or a list."""
    if is_dynamo_compiling() or _dispatch_modes() or _jit_is_tracing():
        return like.new_empty(shape, dtype=dtype)
    return _native.empty(like, shape, dtype)


def apply(function: Any, *args: Any) -> Tensor:
    """`apply` of an autograd `Function`. Its attribute `op`, if it has one, names it in errors."""
    if is_dynamo_compiling():
        result = function.apply(*args)
    elif _is_intercepted():
        refuse_transforms(getattr(function, "op", "fp8_torch"), args)
        result = function.apply(*args)
    else:
        # `Function.apply` only prepares for `torch.func`, and then calls this.
        base: Any = super(torch.autograd.Function, function)
        result = base.apply(*args)
    return cast(Tensor, result)


class _Entry:
    """One schema. The dispatcher costs more than a launch, so plain eager calls go around it."""

    def __init__(
        self,
        name: str,
        signature: str,
        kernel: Callable[..., Any],
        shapes: Callable[..., Any],
        gradient: Gradient,
        flops: Callable[..., int] | None,
        written: Sequence[str] = (),
    ) -> None:
        # The compiler must not change an operand's layout.
        _library.define(name + signature, tags=[torch.Tag.needs_exact_strides])
        self.op = name.removesuffix("_into")
        self.kernel = kernel
        self.shapes = shapes
        self.guard = functools.partial(guard, self.op, gradient, written)
        self.detaches = gradient == "warn" and not written
        self.overload = getattr(torch.ops.fp8, name).default
        self.tensors = [
            (index, argument.name, PLAIN if str(argument.type) == "Tensor" else _PLAIN_OR_NONE)
            for index, argument in enumerate(self.overload._schema.arguments)
            if "Tensor" in str(argument.type)
        ]
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, self._autograd, "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=_library)
        if flops:
            register_flop_formula(self.overload.overloadpacket, get_raw=True)(
                lambda *args, out_val: flops(*args[len(written) :])
            )

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            if self.detaches:
                # Once it is traced, the guard could not tell a parameter from an activation.
                args = tuple([x.detach() if isinstance(x, Parameter) else x for x in args])
            return self.overload(*args)
        for index, _, plain in self.tensors:
            if type(args[index]) not in plain:
                self._check_types(args)
                return self.overload(*args)
        if args[0].is_meta or _is_intercepted():
            refuse_transforms(self.op, args)
            return self.overload(*args)
        if is_grad_enabled() and _any_requires_grad(*args):
            return self.guard(self.kernel, args)
        return self.kernel(*args)

    def _autograd(self, *args: Any) -> Any:
        return self.guard(self._below_autograd, args)

    def _below_autograd(self, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*args)

    def _check_types(self, args: Sequence[Any]) -> None:
        for index, name, plain in self.tensors:
            if type(args[index]) not in plain:
                check_tensor(self.op, name, args[index])

    def _fake(self, *args: Any) -> Any:
        """A single meta tensor brings a call here, where nothing would write the others."""
        given = [(name, args[index]) for index, name, _ in self.tensors if args[index] is not None]
        for name, tensor in given:
            if tensor.device != args[0].device:
                raise ValueError(
                    f"{self.op}: `{name}` must be on the op's device, {args[0].device}, "
                    f"but it is on {tensor.device}"
                )
        return self.shapes(*args)


class Op(Generic[Result]):
    """A native function as a pair of PyTorch ops. They have no derivatives."""

    def __init__(
        self,
        name: str,
        arguments: str,
        native: Callable[..., object],
        allocate: Callable[..., Result],
        outputs: Sequence[str] = ("out",),
        optional_outputs: Sequence[str] = (),
        *,
        gradient: Gradient = "warn",
        flops: Callable[..., int] | None = None,
    ) -> None:
        """
        Args:
            name: The op's name in the namespace `fp8`.
            arguments: The inputs, in the syntax of PyTorch's schemas. The first is a tensor.
            native: Takes the outputs, the optional outputs, then the inputs.
            allocate: Makes the outputs from the inputs. It is also the op's shape function.
            outputs: Their names.
            optional_outputs: The names of those that only `into` can ask for.
            gradient: What happens if autograd meets the op.
            flops: Counts a call from its inputs, for `FlopCounterMode`.
        """
        absent = (None,) * len(optional_outputs)

        def compute(*args: Any) -> Result:
            try:
                result = allocate(*args)
            except torch.OutOfMemoryError as error:
                raise OutOfMemoryError(*error.args) from None
            if isinstance(result, tuple):
                native(*result, *absent, *args)
            else:
                native(result, *args)
            return result

        def write(*args: Any) -> None:
            native(*args)
            increment_version([out for out in args[: len(written)] if out is not None])

        written = [*outputs, *optional_outputs]
        mutable = ", ".join(
            f"Tensor({alias}!){'?' if output in optional_outputs else ''} {output}"
            for alias, output in zip(string.ascii_lowercase, written, strict=False)
        )
        returns = ", ".join(["Tensor"] * len(outputs))
        self.compute = compute
        """`new` with no checks, where `is_plain_eager` holds and autograd is off."""
        self.new: Callable[..., Result] = _Entry(
            name, f"({arguments}) -> ({returns})", compute, allocate, gradient, flops
        ).__call__
        signature = f"({mutable}, {arguments}) -> ()"
        self.into: Callable[..., None] = _Entry(
            f"{name}_into", signature, write, lambda *_: None, gradient, flops, written
        ).__call__

    def __call__(self, out: Result | None, *args: Any) -> Result:
        """Returns the one output: `out` if it is given, or else a new tensor."""
        if out is None:
            return self.new(*args)
        self.into(out, *args)
        return out
