"""All-reduces buckets of gradients, whichever of them each rank has."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._interop import BucketSender, Group
from torchweld.optim import multi_tensor


class AllReduce:
    """Starts to sum the gradients of parameters of one dtype over the ranks.

    The buffer has room for every parameter, and ends in a mark for each, which is nonzero if any rank had its gradient.
    """

    @torch.no_grad()
    def __init__(
        self, params: Sequence[Tensor], factor: float = 1.0, in_fp32: bool = False, group: Group = None
    ) -> None:
        self._params, self._size = params, sum(map(Tensor.numel, params))
        self._present = [param.grad is not None for param in params]
        dtype = torch.float32 if in_fp32 and params[0].itemsize == 2 else None
        self._flat = params[0].new_empty(self._size + len(params), dtype=dtype)
        self._flat[self._size :] = 1
        parts = multi_tensor.unflatten(self._flat[: self._size], params)
        for index in (index for index, present in enumerate(self._present) if not present):
            parts[index].zero_()
            self._flat[self._size + index] = 0
        grads = [param.grad for param in params if param.grad is not None]
        multi_tensor.scale(grads, factor, out=[part for part, has in zip(parts, self._present, strict=True) if has])
        self._work: Any = dist.all_reduce(self._flat, group=group, async_op=True)

    @torch.no_grad()
    def finish(self, factor: float, as_views: bool = False) -> Tensor:
        """Gives the parameters `factor` times the sums. With `as_views`, these are views of the returned buffer."""
        self._work.wait()
        # Only a rank that lacked a gradient must read the marks, which syncs.
        marks = self._present if all(self._present) else self._flat[self._size :].tolist()
        flat = self._flat[: self._size]
        flat = flat.mul_(factor).to(self._params[0].dtype) if as_views else flat
        parts = multi_tensor.unflatten(flat, self._params)
        used = [(param, part) for param, part, mark in zip(self._params, parts, marks, strict=True) if mark]
        for param, part in used:
            if as_views or param.grad is None:
                param.grad = part if as_views else torch.empty_like(param)
        if not as_views:
            grads: list[Any] = [param.grad for param, _ in used]
            multi_tensor.scale([part for _, part in used], factor, out=grads)
        return flat


class Averager(BucketSender):
    """Sends the buckets of a `DistributedDataParallel`, by the options that it has at the time."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__()
        self._wrapper: Any = weakref.proxy(wrapper)
        self._started: dict[int, AllReduce] = {}

    @property
    def syncs(self) -> bool:  # type: ignore[override]
        return not self._wrapper._disable_allreduce

    def _send(self, index: int) -> None:
        wrapper = self._wrapper
        factor, group = 1 / wrapper.gradient_predivide_factor, wrapper._groups[index % len(wrapper._groups)]
        self._started[index] = AllReduce(self._members[index], factor, wrapper.allreduce_always_fp32, group)

    def _before_round(self) -> None:
        self._started = {}

    def finish_round(self) -> None:
        super().finish_round()
        wrapper, started, self._started = self._wrapper, self._started, {}
        factor = wrapper.gradient_predivide_factor / wrapper.world_size if wrapper.gradient_average else 1.0
        buffers = [bucket.finish(factor, wrapper.retain_allreduce_buffers) for bucket in started.values()]
        wrapper.allreduce_buffers = buffers if wrapper.retain_allreduce_buffers else []
