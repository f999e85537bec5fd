"""Keeps a derivative from stopping silently at an op, since no op has one of its own."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

Gradient: TypeAlias = Literal["warn", "refuse", "ignore"]
"""What an op does with an input that needs a gradient.

"warn" detaches the result, with a warning. "ignore" detaches it without one, which suits a
statistic. "refuse" is for the forward pass of an autograd `Function`: `torch.export` keeps the op
and drops the `Function`, so a backward pass that reaches the op is an error.
"""

transforms_are_active = torch._C._are_functorch_transforms_active


def refuse_transforms(op: str, args: Sequence[Any]) -> None:
    if transforms_are_active():
        raise RuntimeError(
            f"{op}: `torch.func`'s transforms, such as `vmap` and `grad`, are not supported; pass "
            "a batch as leading axes, and differentiate with `torch.autograd.grad`"
        )
    _refuse_tangents(op, args)


def refuse_second_derivative(op: str) -> None:
    """For a backward pass, in which autograd is on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no second derivative, so `create_graph` must be off")


def _refuse_tangents(op: str, args: Sequence[Any]) -> None:
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args
    ):
        raise RuntimeError(
            f"{op}: an input has a tangent, but forward-mode AD is not supported; differentiate "
            "with `torch.autograd.grad`, or detach the input"
        )


def guard(
    op: str,
    gradient: Gradient,
    written: Sequence[str],
    run: Callable[..., Any],
    args: Sequence[Any],
) -> Any:
    """`run(*args)` as autograd should see it. `written` names the outputs that lead `args`."""
    _refuse_tangents(op, args)
    if not torch.is_grad_enabled():
        return run(*args)
    for name, out in zip(written, args, strict=False):
        if out is not None and out.requires_grad:
            raise ValueError(
                f"{op}: `{name}` requires a gradient, but autograd does not record what is written "
                "to it; let the op return a new tensor, or call it under `torch.no_grad()`"
            )
    leaves = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    if leaves and gradient == "refuse" and not written:
        return _NoDerivative.apply(op, run, *args)  # type: ignore[no-untyped-call]
    # Quantizing a model's parameters for inference is no mistake, even outside `no_grad`.
    if gradient != "ignore" and any(not isinstance(x, torch.nn.Parameter) for x in leaves):
        # With one text and one place, Python's default filter shows this once.
        warnings.warn(
            "fp8_torch: an input needs a gradient, but quantize and the GEMMs return detached "
            "results, so none will reach it through them. To train, use `Float8Linear` or "
            "`fake_quantize`. Otherwise detach the input, or use `torch.no_grad()`",
            stacklevel=1,
        )
    return run(*args)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, run: Callable[..., Any], *args: Any) -> Any:
        ctx.op = op
        return run(*args)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"fp8.{ctx.op} has no derivative outside its layer, as in an exported program; train "
            "the module itself, eagerly or under `torch.compile`, and export it for inference"
        )
