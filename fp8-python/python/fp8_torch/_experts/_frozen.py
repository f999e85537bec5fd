"""The layer of experts for inference, whose weights are stored in FP8."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from .. import _native
from .._autograd import refuse_transforms
from .._ops import check_tensor, is_plain_eager, needs_gradient
from .._quantize import quantize
from .._sources import Granularity
from .._stored import ROW_ALIGNMENT, StoredModule, aligned, decode
from ._grouped import grouped_linear
from ._modules import ACTIVATIONS, STACKS, Activation, activation_of, check_activation, obstacle
from ._routing import route

_SCHEMES: dict[str, Granularity] = {"row": "row", "tensor": "tensor", "block": "128x128"}


class FrozenExperts(StoredModule):
    """A mixture of gated MLPs for inference. One native call routes the tokens, quantizes them,
    runs both GEMMs and sums each token's results, with no synchronization.

    The tensors that it is built from are its `state_dict`, under the same names. Codes and scales
    keep their dtypes under `.to()`. Gradients reach `hidden_states` and `top_k_weights`, so that
    adapters can train around it.
    """

    _stored = ("gate_up_proj", "gate_up_proj_scale", "down_proj", "down_proj_scale")

    gate_up_proj: Tensor
    gate_up_proj_scale: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj: Tensor
    down_proj_scale: Tensor
    down_proj_bias: Tensor | None

    def __init__(
        self,
        gate_up_proj: Tensor,
        gate_up_proj_scale: Tensor,
        down_proj: Tensor,
        down_proj_scale: Tensor,
        gate_up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        *,
        activation: Activation = "silu",
        first_expert: int = 0,
        total_experts: int | None = None,
    ) -> None:
        """
        Args:
            gate_up_proj: E×2H×K of E4M3 or E5M2, with each gate before its up projection.
            gate_up_proj_scale: For codes of E×N×K, one of E×1×1, E×N×1, E×N×⌈K/128⌉ and
                E×⌈N/128⌉×⌈K/128⌉. Activations are quantized per token against the first two, and
                otherwise in 1×128 blocks.
            down_proj: E×K×H.
            down_proj_scale: As for the other projection.
            gate_up_proj_bias: E×2H.
            down_proj_bias: E×K.
            activation: "silu", "gelu" or "gelu_tanh".
            first_expert: The router's id for the first of these experts, if they are a shard.
            total_experts: How many the router chooses among. By default these are the last.
        """
        super().__init__()
        for name, tensor in zip(
            self._stored,
            (gate_up_proj, gate_up_proj_scale, down_proj, down_proj_scale),
            strict=True,
        ):
            check_tensor("FrozenExperts", name, tensor)
            if tensor.dim() != 3:
                raise ValueError(
                    f"FrozenExperts: `{name}` must have three axes, the first for the experts, but "
                    f"it is {list(tensor.shape)}"
                )
            self.register_buffer(name, tensor.detach())
        for name, bias in (
            ("gate_up_proj_bias", gate_up_proj_bias),
            ("down_proj_bias", down_proj_bias),
        ):
            self.register_buffer(name, None if bias is None else bias.detach().contiguous())
        self.activation = check_activation("FrozenExperts", activation)
        end = first_expert + len(down_proj)
        self.first_expert = first_expert
        self.total_experts = end if total_experts is None else total_experts
        if first_expert < 0 or self.total_experts < end:
            raise ValueError(
                f"FrozenExperts: the {len(down_proj)} experts from `first_expert` on must lie "
                f"within `total_experts`, but those are {first_expert} and {total_experts}"
            )
        self._repack()

    @classmethod
    def from_float(cls, experts: nn.Module, scheme: str = "row") -> "FrozenExperts":
        """A new layer from transformers' experts or `Float8Experts`.

        Args:
            experts: They are left as they are.
            scheme: The weights of an expert that share a scale: "row", "tensor" or "block".
        """
        if scheme not in _SCHEMES:
            raise ValueError(
                f"from_float: `scheme` must be one of {tuple(_SCHEMES)}, but it is {scheme!r}"
            )
        activation = activation_of(experts)
        if (reason := obstacle(experts)) or activation is None:
            raise ValueError(f"from_float: {type(experts).__name__} cannot be converted: {reason}")
        gate_up, down = (
            quantize(weight.detach().contiguous(), granularity=_SCHEMES[scheme], per_matrix=True)
            for weight in map(experts.get_parameter, STACKS)
        )
        return cls(*gate_up, *down, activation=activation).train(experts.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts, in the shape and dtype of `hidden_states`.

        Args:
            hidden_states: Tokens of width K, along any leading axes.
            top_k_index: int32, uint32 or int64: the ids of each token's experts, along the last
                axis. An id that the layer does not hold, such as −1, adds nothing.
            top_k_weights: The router's weight for each of those.
        """
        inputs = hidden_states, top_k_index, top_k_weights
        for name, tensor in zip(
            ("hidden_states", "top_k_index", "top_k_weights"), inputs, strict=True
        ):
            check_tensor("FrozenExperts", name, tensor)
        arguments = (
            *inputs,
            *(self.gate_up_proj, self.gate_up_proj_scale, self.gate_up_proj_bias),
            *(self.down_proj, self.down_proj_scale, self.down_proj_bias),
            *(self.activation, self.first_expert, self.total_experts),
        )
        if is_plain_eager(*inputs, self.down_proj) and not needs_gradient(*arguments):
            return _compute(*arguments)
        if not torch.compiler.is_dynamo_compiling():
            refuse_transforms("FrozenExperts", inputs)
        result: Tensor = _OP(*arguments)
        return result

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down_proj.shape
        shard = f", first_expert={self.first_expert}" if experts < self.total_experts else ""
        return f"{experts=}, {hidden=}, {intermediate=}, activation={self.activation}{shard}"


def _allocate(hidden_states: Tensor, *_: Any) -> Tensor:
    return hidden_states.new_empty(hidden_states.shape)


def _compute(*arguments: Any) -> Tensor:
    x, index, weights, gate_up, gate_up_scale, gate_up_bias, down, *rest = arguments
    if gate_up.shape[-1] % ROW_ALIGNMENT or down.shape[-1] % ROW_ALIGNMENT:
        # An exported program that was moved or saved has lost the padding.
        gate_up, down = aligned(gate_up), aligned(down)
    out, inputs = _allocate(x), (x.contiguous(), index.contiguous(), weights.contiguous())
    _native.frozen_experts(out, *inputs, gate_up, gate_up_scale, gate_up_bias, down, *rest)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation, ctx.first_expert, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Runs the layer again as it trains, on weights that are dequantized for that long."""
    if any(ctx.needs_input_grad[3:]):
        raise RuntimeError(
            "FrozenExperts: a weight, a scale or a bias requires a gradient, but they are frozen; "
            "call `requires_grad_(False)` on them, or train with `Float8Experts`"
        )
    x, index, weights, *stored = ctx.saved_tensors
    routing = route(index, len(stored[0]), ctx.first_expert)

    def project(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        rows = grouped_linear(rows, decode(codes, scales, x.dtype), routing.offs)
        if bias is None:
            return rows
        numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = torch.searchsorted(routing.offs[:-1], numbers, right=True)
        return rows + bias[experts].to(rows.dtype)

    with torch.enable_grad():
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        gate, up = project(routing.dispatch(x), *stored[:3]).chunk(2, -1)
        rows = project(ACTIVATIONS[ctx.activation](gate) * up, *stored[3:])
        out = routing.combine(rows, weights)
    grad_x, grad_weights = torch.autograd.grad(out, (x, weights), gradient)
    return grad_x, None, grad_weights, *[None] * (len(ctx.needs_input_grad) - 3)


def _flops(x: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, *_: Any, **__: Any) -> int:
    """As if no choice were dropped. The down projection is half as large as the other."""
    return 3 * index.numel() * gate_up.shape[1] * gate_up.shape[2]


_OP = torch.library.custom_op(
    "fp8::frozen_experts",
    _compute,
    mutates_args=(),
    schema="(Tensor hidden_states, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up_proj, "
    "Tensor gate_up_proj_scale, Tensor? gate_up_proj_bias, Tensor down_proj, "
    "Tensor down_proj_scale, Tensor? down_proj_bias, str activation, int first_expert, "
    "int total_experts) -> Tensor",
)
_OP.register_fake(_allocate)
_OP.register_autograd(_backward, setup_context=_save)
register_flop_formula(torch.ops.fp8.frozen_experts, get_raw=True)(_flops)
