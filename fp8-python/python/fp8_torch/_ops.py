"""Registers the native functions with `torch.library`, and calls them the cheapest way that works.

Each op is `torch.ops.fp8.NAME`, which returns new tensors, and `torch.ops.fp8.NAME_into`, which
writes to its first arguments. A native function has the signature of the second.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

Result = TypeVar("Result", bound=Tensor | tuple[Tensor | None, ...])

_library = torch.library.Library("fp8", "DEF")
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_PLAIN_OR_NONE = _PLAIN | {type(None)}
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing


def check_tensor(op: str, name: str, argument: object) -> None:
    if not isinstance(argument, Tensor):
        raise TypeError(f"{op}: `{name}` must be a tensor, but it is a {type(argument).__name__}")


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors, and nothing traces or intercepts the ops on them."""
    if is_dynamo_compiling() or _dispatch_modes() or _jit_is_tracing():
        return False
    return all(type(tensor) in _PLAIN and not tensor.is_meta for tensor in tensors)


def apply(function: Any, *args: Any) -> Tensor:
    """`apply` of an autograd `Function`, which PyTorch leaves untyped."""
    result: Tensor = function.apply(*args)
    return result


class _Entry:
    """One schema. The dispatcher costs more than a launch, so plain eager calls go around it."""

    def __init__(
        self, name: str, signature: str, kernel: Callable[..., Any], shapes: Callable[..., Any]
    ) -> None:
        # The compiler must not change an operand's layout.
        _library.define(name + signature, tags=[torch.Tag.needs_exact_strides])
        self.op = name.removesuffix("_into")
        self.kernel = kernel
        self.shapes = shapes
        self.overload = getattr(torch.ops.fp8, name).default
        self.tensors = [
            (index, argument.name, _PLAIN if str(argument.type) == "Tensor" else _PLAIN_OR_NONE)
            for index, argument in enumerate(self.overload._schema.arguments)
            if "Tensor" in str(argument.type)
        ]
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(self.overload, self._fake, lib=_library)

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.overload(*args)
        for index, _, plain in self.tensors:
            if type(args[index]) not in plain:
                self._check_types(args)
                return self.overload(*args)
        if args[0].is_meta or _dispatch_modes() or _jit_is_tracing():
            return self.overload(*args)
        return self.kernel(*args)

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
    """A native function as a pair of PyTorch ops. They record no gradients."""

    def __init__(
        self,
        name: str,
        arguments: str,
        native: Callable[..., object],
        allocate: Callable[..., Result],
        outputs: Sequence[str] = ("out",),
        optional_outputs: Sequence[str] = (),
    ) -> None:
        """
        Args:
            name: The op's name in the namespace `fp8`.
            arguments: The inputs, in the syntax of PyTorch's schemas. The first is a tensor.
            native: Takes the outputs, the optional outputs, then the inputs.
            allocate: Makes the outputs from the inputs. It is also the op's shape function.
            outputs: Their names.
            optional_outputs: The names of those that only `into` can ask for.
        """
        absent = (None,) * len(optional_outputs)

        def compute(*args: Any) -> Result:
            result = allocate(*args)
            if isinstance(result, tuple):
                native(*result, *absent, *args)
            else:
                native(result, *args)
            return result

        def write(*args: Any) -> None:
            native(*args)
            increment_version([out for out in args[: len(written)] if out is not None])

        written = [
            f"Tensor({alias}!){'?' if output in optional_outputs else ''} {output}"
            for alias, output in zip(
                string.ascii_lowercase, [*outputs, *optional_outputs], strict=False
            )
        ]
        returns = ", ".join(["Tensor"] * len(outputs))
        self.new: Callable[..., Result] = _Entry(
            name, f"({arguments}) -> ({returns})", compute, allocate
        ).__call__
        self.into: Callable[..., None] = _Entry(
            f"{name}_into", f"({', '.join(written)}, {arguments}) -> ()", write, lambda *_: None
        ).__call__

    def __call__(self, out: Result | None, *args: Any) -> Result:
        """Returns the one output: `out` if it is given, or else a new tensor."""
        if out is None:
            return self.new(*args)
        self.into(out, *args)
        return out
