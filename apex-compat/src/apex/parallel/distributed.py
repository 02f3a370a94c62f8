"""Averages gradients over the ranks. Unlike torch's wrapper, it needs no forward call and leaves buffers alone."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from apex.parallel._averaging import AllReduce, Averager
from torchweld._interop import check_replicated, place_in
from torchweld.optim import multi_tensor


def _by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        kinds[tensor.dtype, tensor.device].append(tensor)
    return list(kinds.values())


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """One collective for each dtype, in place. An all-reduce is averaged."""
    for alike in _by_kind(tensors):
        flat = torch.cat([tensor.flatten() for tensor in alike])
        call(flat, *extra_args or ())
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        torch._foreach_copy_(alike, multi_tensor.unflatten(flat, alike))


def _trainable(module: torch.nn.Module) -> list[list[Tensor]]:
    """By dtype and device, and last first, as backward meets them."""
    return _by_kind(param for param in reversed(list(module.parameters())) if param.requires_grad)


def _broadcast_parameters(module: torch.nn.Module) -> None:
    check_replicated(list(module.parameters()), [None])
    flat_dist_call(module.parameters(), dist.broadcast, (0,))


class Reducer:
    """Averages a module's gradients, or a list of tensors, whenever `reduce` is called."""

    def __init__(self, module_or_grads_list: torch.nn.Module | Sequence[Tensor]) -> None:
        self.module = module_or_grads_list if isinstance(module_or_grads_list, torch.nn.Module) else None
        self.grads = [] if isinstance(module_or_grads_list, torch.nn.Module) else list(module_or_grads_list)
        if self.module is not None:
            _broadcast_parameters(self.module)

    def reduce(self) -> None:
        flat_dist_call(self.grads, dist.all_reduce)
        for params in () if self.module is None else _trainable(self.module):
            AllReduce(params).finish(1 / dist.get_world_size())


class DistributedDataParallel(torch.nn.Module):
    """Every backward ends with the gradients averaged. A parameter that a rank did not use counts as zero there.

    Args:
        message_size: Gradients travel during backward, in buckets of at least this many elements.
        delay_allreduce: Send them all at the end of backward instead.
        retain_allreduce_buffers: Make the gradients views of the flat buffers in `allreduce_buffers`.
        gradient_predivide_factor: Divide by this before the sum. Without `gradient_average`, that is all.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Sequence[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Any], Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is not an option: shared parameters need none")
        super().__init__()
        self.module, self.world_size = module, float(place_in(None)[1])
        self.message_size, self.delay_allreduce = message_size, delay_allreduce
        self.retain_allreduce_buffers, self.allreduce_always_fp32 = retain_allreduce_buffers, allreduce_always_fp32
        self.gradient_average, self.gradient_predivide_factor = gradient_average, gradient_predivide_factor
        self._groups = list(allreduce_communicators[0]) if allreduce_communicators else [None]
        self.allreduce_trigger_params, self.allreduce_communicators = allreduce_trigger_params, allreduce_communicators
        self.num_allreduce_streams, self.prof = num_allreduce_streams, prof
        self._disable_allreduce = False
        _broadcast_parameters(module)
        self._reset()
        self._watch()

    def _reset(self) -> None:
        self.allreduce_buffers: list[Tensor] = []
        self._averager = Averager(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("allreduce_buffers", "_averager")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    def disable_allreduce(self) -> None:
        self._disable_allreduce = True

    def _watch(self) -> None:
        """On every forward, since programs freeze, unfreeze and cast parameters as they go."""
        buckets: list[list[Tensor]] = []
        for alike in _trainable(self.module):
            filled = None
            for param in alike:
                if filled is None or (filled >= self.message_size and not self.delay_allreduce):
                    buckets.append([])
                    filled = 0
                buckets[-1].append(param)
                filled += param.numel()
        self._averager.drop_round()
        self._averager.overlaps = not self.delay_allreduce
        self._averager.watch(buckets)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:  # Not activation checkpointing's second forward.
            self._watch()
        return self.module(*inputs, **kwargs)
