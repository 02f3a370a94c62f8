"""A mixture whose experts are dealt out to the ranks, each of which has tokens of its own."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from torchweld._core.collectives import Group, chunk_of, place_in, stacked_over_ranks
from torchweld._core.library import Function
from torchweld._core.precision import cast, for_matmul, upcast
from torchweld._core.products import as_matrix
from torchweld._distributed.all_to_all import all_to_all
from torchweld._ops.dense.experts.api import check_ids, check_routing
from torchweld._ops.dense.experts.mixture import Experts, MixtureOfExperts
from torchweld._ops.dense.linear.api import check_features


def _sharded(local: Tensor, count: int, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard  # It takes a second to import.

    whole = torch.empty(count, *local.shape[1:], device="meta")
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


class _Local(Function):
    """`to_local`. That one guesses the whole gradient's strides, and may then start a collective on one rank alone."""

    @staticmethod
    def forward(ctx: Any, param: Any) -> Tensor:
        ctx.whole = len(param), param.device_mesh
        return param.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _sharded(grad.contiguous(), *ctx.whole)


def _local(param: Any) -> Any:
    return None if param is None else _Local.apply(param)


class ShardedExperts(Experts):
    """Its parameters are DTensors of all the experts, so that checkpoints and gradient norms see them whole."""

    def __init__(self, group: Group, average_gradients: bool, *arguments: Any) -> None:
        self.process_group, (self._rank, self._ranks) = group, place_in(group)
        self._divisor = self._ranks if average_gradients else 1
        super().__init__(*arguments)
        self.register_load_state_dict_pre_hook(_take_own_experts)

    @property
    def own(self) -> range:
        """The ids of this rank's experts."""
        return chunk_of(self.num_experts, self._rank, self._ranks)

    def _allocate(self, shape: tuple[int, ...], factory: dict[str, Any]) -> Parameter:
        from torch.distributed.device_mesh import DeviceMesh

        local = torch.empty(len(self.own), *shape[1:], **factory)
        group: Group = self.process_group or dist.group.WORLD
        kind = ("cuda" if "nccl" in dist.get_backend(group) else "cpu") if local.is_meta else local.device.type
        return Parameter(_sharded(local, shape[0], DeviceMesh.from_group(group, kind)))

    def _each_expert(self, param: Tensor) -> Iterator[Tensor]:
        """Every rank draws every expert's weights, so that under one seed they differ, and equal one process's."""
        local, own = _local(param), self.own
        spare = local.new_empty(local.shape[1:])
        return (local[expert - own.start] if expert in own else spare for expert in range(self.num_experts))

    def forward(self, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """A token travels once to each rank that has any of its experts, and comes back summed over those."""
        if check_features(input) != self.down_proj.shape[1]:
            raise ValueError(f"input must have {self.down_proj.shape[1]} features, got shape {tuple(input.shape)}")
        check_routing(input, experts, weights)
        check_ids(experts, self.num_experts)
        rows, experts, weights = as_matrix(for_matmul(input)), as_matrix(experts), as_matrix(weights)
        each = len(chunk_of(self.num_experts, 0, self._ranks))
        owners = torch.where(experts < self.num_experts, experts // each, -1)
        travels = (owners == torch.arange(self._ranks, device=rows.device)[:, None, None]).any(2)
        traffic = stacked_over_ranks(travels.sum(1), self.process_group).tolist()
        sent, received = traffic[self._rank], [counts[self._rank] for counts in traffic]
        token = travels.nonzero()[:, 1]
        arrived = [self._swap(values[token], sent, received, self._divisor) for values in (rows, experts, weights)]
        results = self._swap(self._run_own(*arrived), received, sent, 1 / self._divisor)
        # Unlike `index_add`, this sums in a fixed order.
        total = upcast(results.new_zeros(rows.shape)).index_put((token,), upcast(results), accumulate=True)
        return cast(total, rows.dtype).view(input.shape)

    def _swap(self, rows: Tensor, sent: list[int], received: list[int], factor: float) -> Tensor:
        width = rows.shape[1]
        sizes, shapes = [count * width for count in sent], [(count, width) for count in received]
        return all_to_all(rows.flatten(), sizes, shapes, self.process_group, factor).view(sum(received), width)

    def _run_own(self, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        local = tuple(map(_local, self._params()))
        if not (own := self.own):
            # These are all empty. Using them makes this rank's backward take part in the same exchanges as the others'.
            return rows + cast(sum(one.sum() for one in (weights, *local) if one is not None), rows.dtype)  # type: ignore[type-var]
        ids = torch.where((experts >= own.start) & (experts < own.stop), experts - own.start, len(own))
        return self._run(rows, ids, weights, local, int((ids < len(own)).sum()) if self.fp8 else 0)


def _take_own_experts(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, param in module.named_parameters():
        saved = state.get(prefix + name)
        if isinstance(saved, Tensor) and not hasattr(saved, "placements") and saved.shape == param.shape:
            own = saved.detach()[module.own.start : module.own.stop].clone(memory_format=torch.contiguous_format)
            state[prefix + name] = _sharded(own, len(saved), param.device_mesh)


class ShardedMixtureOfExperts(MixtureOfExperts):
    """`MixtureOfExperts`, with its arguments, where a rank holds only some of the experts.

    The router, `gate`, is whole on every rank, and is averaged like any other layer. The parameters of `experts` are
    DTensors split along their first dimension, which DDP and FSDP2 must be told to ignore. It also loads the state of a
    whole `MixtureOfExperts`. Every rank must call it, with or without tokens, and each call waits for the GPU.

    Args:
        process_group: The ranks that share the experts; by default, all.
        average_gradients: Divide the experts' gradients by the count of ranks, as DDP does with all the others.
    """

    def __init__(self, *args: Any, process_group: Group = None, average_gradients: bool = True, **kwargs: Any) -> None:
        vars(self)["_sharing"] = process_group, average_gradients
        super().__init__(*args, **kwargs)

    def _make_experts(self, *arguments: Any) -> Experts:
        return ShardedExperts(*vars(self).pop("_sharing"), *arguments)
