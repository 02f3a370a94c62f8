"""Sorts parameters into buckets, reduce-scatters their gradients, and gathers their new values."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._distributed.bucket import Bucket
from torchweld._distributed.sender import BucketSender, check_replicated
from torchweld.optim.multi_tensor import unflatten

_BUCKETS_IN_FLIGHT = 2


class Reducer(BucketSender):
    """The traffic of a sharded optimizer. `shards` holds each parameter's rows on this rank, as a DTensor."""

    def __init__(self, mesh: Any, bucket_bytes: float, reduce_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.mesh, self._bucket_bytes, self._reduce_dtype = mesh, bucket_bytes, reduce_dtype
        self.buckets: list[Bucket] = []
        self.shards: dict[Tensor, Tensor] = {}

    def adopt(self, params: Iterable[Tensor]) -> None:
        """Takes on the trainable parameters that are new to it, with the first rank's values."""
        self.follow_casts()
        new = [
            param
            for param in dict.fromkeys(params)
            if param.requires_grad and param.numel() and param not in self.shards
        ]
        if not new:
            return
        check_replicated(new, self.mesh.get_all_groups())
        buckets = list(self._sort(reversed(new)))  # Backward meets the last layers first.
        for members in buckets:
            self._broadcast(members)
        self._add_buckets(buckets)
        self.settled = False  # On every rank, though only some may have gradients for the new parameters.

    def follow_casts(self) -> None:
        """Makes the buckets anew if the model has changed its dtype, as `model.half()` does. It sends nothing."""
        if all(bucket.fits_its_parameters() for bucket in self.buckets):
            return
        params = list(self.shards)
        if any(param.device != self.shards[param].device for param in params):
            raise RuntimeError("the parameters have left their device: move the model before making the optimizer")
        if any(bucket.holds_gradients for bucket in self.buckets):
            raise RuntimeError("the model was cast between backward and the step: step or call zero_grad first")
        self.buckets, self.shards = [], {}
        self._add_buckets(self._sort(params))

    _before_round = follow_casts

    def _add_buckets(self, buckets: Iterable[list[Tensor]]) -> None:
        for members in buckets:
            self.buckets.append(Bucket(members, self.mesh, self._reduce_dtype))
            self.shards.update(zip(members, self.buckets[-1].shards, strict=True))
        self.watch([bucket.params for bucket in self.buckets])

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

    def _send(self, index: int) -> None:
        if index >= _BUCKETS_IN_FLIGHT:
            self.buckets[index - _BUCKETS_IN_FLIGHT].collect()
        self.buckets[index].scatter_gradients()

    def clear(self) -> None:
        for bucket in self.buckets:
            bucket.clear()
        self.drop_round()
        self.settled = False

    def flush(self) -> None:
        """Sends the gradients that are still with their parameters. Every rank must call it."""
        if not self.settled or any(param.grad is not None for param in self.shards):
            self.drop_round()
            self.finish_round()

    def gradients(self) -> dict[Tensor, Tensor | None]:
        """This rank's shard of each parameter's mean gradient, or None where no rank had one."""
        self.flush()
        if self.mesh.ndim == 2:
            for work in [bucket.sum_over_replicas() for bucket in self.buckets if not bucket.summed_over_replicas]:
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
