"""FSDP2's all-gather in FP8. Importing this loads `torch.distributed.tensor`, which is slow.

Each rank quantizes its shard under the scales of the whole weight, so only codes are gathered.
FSDP2 finds the two hooks for that on the type of a parameter's local tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from .._quantize import BLOCK, amax
from .._recipe import check_gathering
from ._gathered import GatheredWeight
from ._operands import CASTS, Cast, max_across, quantize_as

_aten = torch.ops.aten
# What sharding, moving and copying a parameter call. The results of other ops are plain tensors.
_PRESERVING = {
    *(_aten.detach, _aten.alias, _aten.view, _aten.as_strided, _aten.slice, _aten.split),
    *(_aten.clone, _aten._to_copy, _aten._pin_memory, _aten.constant_pad_nd),
    *(_aten.empty_like, _aten.new_empty, _aten.new_zeros),
}


def gather_in_fp8(layers: Sequence[nn.Module]) -> None:
    """Replaces the weights of these `Float8Linear`. They share one all-reduce of amaxes."""
    amaxes = _Amaxes(layers)
    for layer in layers:
        weight = layer.get_parameter("weight")
        if not isinstance(weight, _Shardable):
            layer.weight = nn.Parameter(_Shardable(weight.detach()), weight.requires_grad)
            layer.register_state_dict_post_hook(_save_plain)
            layer.register_load_state_dict_post_hook(_count_write)
        vars(layer)["_amaxes"] = amaxes


def _save_plain(layer: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """The saved tensor shares the weight's memory, since checkpoints also load through it."""
    weight = state.get(prefix + "weight")
    if weight is layer.weight:  # `keep_vars` asks for the parameter itself.
        return
    if isinstance(weight, _Shardable):
        state[prefix + "weight"] = weight.plain
    elif isinstance(weight, DTensor) and isinstance(local := weight._local_tensor, _Shardable):
        state[prefix + "weight"] = DTensor.from_local(
            *(local.plain, weight.device_mesh, weight.placements),
            shape=weight.shape,
            stride=weight.stride(),
        )


def _cast_of(layer: Any) -> Cast:
    check_gathering("Float8Linear", layer.recipe.name)
    return CASTS[layer.recipe.name].weight


def _chunk(size: int, ranks: int, rank: int) -> range:
    """The part of an axis that a rank holds."""
    step = -(-size // ranks)
    return range(size)[rank * step : (rank + 1) * step]


def _sharded_dims(weight: DTensor) -> list[int]:
    """The dimensions of the mesh that shard the weight: FSDP's, then any of tensor parallelism."""
    return [dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate()]


def _own_amaxes(weight: DTensor, values: Tensor, cast: Cast) -> Tensor:
    """The amax of each block of the gathered weight, over this rank's `values` alone."""
    if cast.granularity == "tensor":
        return amax(values)
    mesh, (own, *others) = weight.device_mesh, _sharded_dims(weight)
    if getattr(weight.placements[own], "dim", None) != 0:
        raise ValueError(
            "Float8Linear: under the blockwise recipe, `fp8_all_gather` needs a weight that FSDP "
            f"shards along axis 0, but it is placed as {weight.placements}"
        )
    sizes = list(weight.shape)
    for dim in others:
        if isinstance(placement := weight.placements[dim], Shard):
            part = _chunk(sizes[placement.dim], mesh.size(dim), mesh.get_local_rank(dim))
            sizes[placement.dim] = len(part)
    down, across = (-(-size // BLOCK) for size in sizes)
    rows = values.new_zeros((down * BLOCK, across), dtype=torch.float32)
    part = _chunk(sizes[0], mesh.size(own), mesh.get_local_rank(own))
    if part:
        rows[part.start : part.stop] = amax(values, "1x128")
    return rows.view(down, BLOCK, across).amax(1)


class _Amaxes:
    """The amaxes of a model's weights, which are all found again when a forward pass begins.

    That is when a layer is gathered for a forward pass a second time, or after an optimizer's step
    or a load. Every rank sees those events alike, which it would not if it watched its own shards.
    """

    writes = 0

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers = list(layers)
        self.known: dict[nn.Module, Tensor] = {}
        self.used: set[nn.Module] = set()
        self.write = _Amaxes.writes

    def of(self, layer: nn.Module) -> Tensor:
        is_forward = torch._C._current_graph_task_id() == -1
        is_stale = self.write != _Amaxes.writes or (is_forward and layer in self.used)
        if is_stale or layer not in self.known:
            self._find()
        if is_forward:
            self.used.add(layer)
        return self.known[layer]

    def _find(self) -> None:
        self.known, self.used, self.write = {}, set(), _Amaxes.writes
        sharers: dict[str, list[nn.Module]] = {}
        for layer in self.layers:
            weight = layer.weight
            # A layer that is still gathered has no shard in its place.
            if not (isinstance(weight, DTensor) and isinstance(weight._local_tensor, _Shardable)):
                continue
            mesh, cast, dims = weight.device_mesh, _cast_of(layer), _sharded_dims(weight)
            own = _own_amaxes(weight, weight._local_tensor.plain, cast)
            self.known[layer] = own.to(mesh.device_type)
            # No block spans the ranks of tensor parallelism.
            for dim in dims if cast.granularity == "tensor" else dims[:1]:
                sharers.setdefault(mesh.get_group(dim).group_name, []).append(layer)
        for group, layers in sharers.items():
            parts = [self.known[layer] for layer in layers]
            joined = max_across(torch.cat([part.flatten() for part in parts]), group)
            reduced = joined.split([part.numel() for part in parts])
            for layer, part, values in zip(layers, parts, reduced, strict=True):
                self.known[layer] = values.view(part.shape)


def _count_write(*_: Any) -> None:
    _Amaxes.writes += 1


register_optimizer_step_post_hook(_count_write)


class _Shardable(Tensor):
    """An ordinary tensor in all but FSDP2's hooks."""

    plain: Tensor

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> "_Shardable":
        wrapper: _Shardable = Tensor._make_wrapper_subclass(
            *(cls, plain.shape, plain.stride(), plain.storage_offset()),
            dtype=plain.dtype,
            device=plain.device,
        )
        wrapper.plain = plain
        return wrapper

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.plain, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return tree_map_only(Tensor, cls, result) if op.overloadpacket in _PRESERVING else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> Tensor:
        return _Shardable(parts["plain"])

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, _stride: Any, layer: Any, policy: Any
    ) -> tuple[tuple[Tensor], Tensor]:
        """This rank's codes, as bytes, and the scales of the whole weight."""
        cast, dtype = _cast_of(layer), policy.param_dtype or self.dtype
        # The plain all-gather would round to `dtype` first, and rounding keeps the order.
        values, amaxes = self.plain.to(dtype), layer._amaxes.of(layer).to(dtype).float()
        if cast.granularity == "tensor":
            codes, scales = quantize_as(values, cast, amax=amaxes)
        else:
            # A shard may cut a block, so each row takes its own copy of its blocks' amaxes.
            first = _chunk(size[0], mesh.size(), mesh.get_local_rank()).start
            rows = amaxes.repeat_interleave(BLOCK, 0)[first : first + len(values)]
            values = values.reshape(len(values), size[1])
            codes, _ = quantize_as(values, cast._replace(granularity="1x128"), amax=rows)
            # The amax of a lone value is that value, so this applies the rule to every block.
            _, scales = quantize_as(amaxes.view(-1, 1), cast._replace(granularity="row"))
            scales = scales.view(amaxes.shape)
        codes = codes.view(torch.uint8)
        if codes.shape[1] == size[1] and (missing := -(-size[0] // mesh.size()) - len(codes)):
            codes = nn.functional.pad(codes, (0, 0, 0, missing))
        return (codes,), scales

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], scales: Tensor, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """From the second time on, FSDP has refilled the codes of `out` in place."""
        if out is None:
            return GatheredWeight(outputs[0].view(torch.float8_e4m3fn), scales, dtype), ()
        gathered: Any = out._local_tensor if isinstance(out, DTensor) else out
        gathered.scales = scales
        return None
