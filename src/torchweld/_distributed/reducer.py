"""Sends buckets of gradients on their way during backward, in the same order on every rank."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweld._distributed.bucket import Bucket
from torchweld.optim.multi_tensor import unflatten

_HOOKS = WeakIdKeyDictionary()  # By parameter, so that a new optimizer takes it over from an old one.
_BUCKETS_IN_FLIGHT = 2


def _on_gradient(reducer: "weakref.ref[Reducer]", param: Tensor) -> None:
    if (alive := reducer()) is not None:
        alive.arrived(param)


class Reducer:
    """A round reduces every bucket once. Each backward outside `no_sync` is one round."""

    def __init__(self, mesh: Any, bucket_bytes: float, reduce_dtype: torch.dtype | None) -> None:
        self.mesh, self._bucket_bytes, self._reduce_dtype = mesh, bucket_bytes, reduce_dtype
        self.buckets: list[Bucket] = []
        self.shards: dict[Tensor, Tensor] = {}
        self.syncs = True
        self._homes: dict[Tensor, int] = {}
        self.clear()

    def adopt(self, params: Iterable[Tensor]) -> None:
        """Takes on the trainable parameters that are new to it, with the first rank's values."""
        new = [
            param
            for param in dict.fromkeys(params)
            if param.requires_grad and param.numel() and param not in self.shards
        ]
        for members in self._sort(reversed(new)):  # Backward meets the last layers first.
            self._broadcast(members)
            bucket = Bucket(members, self.mesh, self._reduce_dtype)
            self.shards.update(zip(members, bucket.shards, strict=True))
            self._homes.update(dict.fromkeys(members, len(self.buckets)))
            self.buckets.append(bucket)
        for param in new:
            if param in _HOOKS:
                _HOOKS[param].remove()
            _HOOKS[param] = param.register_post_accumulate_grad_hook(functools.partial(_on_gradient, weakref.ref(self)))

    def _sort(self, params: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        filling: dict[torch.dtype, list[Tensor]] = {}
        sizes: dict[torch.dtype, int] = {}
        for param in params:
            filling.setdefault(param.dtype, []).append(param)
            sizes[param.dtype] = sizes.get(param.dtype, 0) + param.nbytes
            if sizes[param.dtype] >= self._bucket_bytes:
                del sizes[param.dtype]
                yield filling.pop(param.dtype)
        yield from filling.values()

    @torch.no_grad()
    def _broadcast(self, params: list[Tensor]) -> None:
        flat = torch.cat([param.flatten() for param in params])
        for group in self.mesh.get_all_groups():
            dist.broadcast(flat, group=group, group_src=0)
        for param, values in zip(params, unflatten(flat, params), strict=True):
            param.copy_(values)

    def clear(self) -> None:
        for bucket in self.buckets:
            bucket.clear()
        self._awaited: list[set[Tensor]] | None = None  # By bucket, while a round is open.
        self._sent, self._settled = 0, False

    def arrived(self, param: Tensor) -> None:
        self._settled = False
        if not self.syncs:
            return
        if self._awaited is None:
            self._awaited = [{param for param in bucket.params if param.requires_grad} for bucket in self.buckets]
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_round)
        self._awaited[self._homes[param]].discard(param)
        while self._sent < len(self.buckets) and not self._awaited[self._sent]:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        if self._sent >= _BUCKETS_IN_FLIGHT:
            self.buckets[self._sent - _BUCKETS_IN_FLIGHT].collect()
        self.buckets[self._sent].scatter_gradients()
        self._sent += 1

    def _finish_round(self) -> None:
        while self._sent < len(self.buckets):
            self._send_next()
        self._awaited, self._sent, self._settled = None, 0, True

    def gradients(self) -> dict[Tensor, Tensor | None]:
        """This rank's shard of each parameter's mean gradient, or None where no rank had one."""
        if not self._settled or any(param.grad is not None for param in self.shards):
            self._finish_round()
        if self.mesh.ndim == 2:
            for work in [bucket.sum_over_replicas() for bucket in self.buckets]:
                work.wait()
        return {
            param: grad
            for bucket in self.buckets
            for param, grad in zip(bucket.params, bucket.gradients(), strict=True)
        }

    def gather_weights(self) -> None:
        """One bucket travels while the one before it is written."""
        started = [bucket.start_gathering() for bucket in self.buckets[:1]]
        for index, bucket in enumerate(self.buckets):
            started += [following.start_gathering() for following in self.buckets[index + 1 : index + 2]]
            bucket.write_weights(*started.pop(0))
