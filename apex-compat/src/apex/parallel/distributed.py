"""Averages gradients over the ranks. Unlike torch's wrapper, it needs no forward call and leaves buffers alone."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._interop import place_in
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


class Reducer:
    """Averages a module's gradients, or a list of tensors, whenever `reduce` is called."""

    def __init__(self, module_or_grads_list: torch.nn.Module | Sequence[Tensor]) -> None:
        self.module = module_or_grads_list if isinstance(module_or_grads_list, torch.nn.Module) else None
        self.grads = [] if isinstance(module_or_grads_list, torch.nn.Module) else list(module_or_grads_list)
        if self.module is not None:
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        params = () if self.module is None else self.module.parameters()
        flat_dist_call([*self.grads, *(param.grad for param in params if param.grad is not None)], dist.all_reduce)


def _on_gradient(wrapper: "weakref.ref[DistributedDataParallel]", param: Tensor) -> None:
    if (alive := wrapper()) is not None:
        alive._arrived(param)


class DistributedDataParallel(torch.nn.Module):
    """Every backward ends with the gradients averaged. The ranks must agree on which parameters have one.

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
        self._disable_allreduce = False
        self._forget()
        flat_dist_call(module.parameters(), dist.broadcast, (0,))
        self._watch()

    def _forget(self) -> None:
        self.allreduce_buffers: list[Tensor] = []
        self._hooked: dict[Tensor, Any] = {}
        self._buckets: list[list[Tensor]] = []
        self._homes: dict[Tensor, int] = {}
        self._awaited: list[set[Tensor]] | None = None  # By bucket, while a backward runs.
        self._sent: list[tuple[list[Tensor], Tensor, Any] | None] = []
        self._stale: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        derived = "allreduce_buffers", "_hooked", "_buckets", "_homes", "_awaited", "_sent", "_stale"
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def enable_allreduce(self) -> None:
        self._disable_allreduce = False

    def disable_allreduce(self) -> None:
        self._disable_allreduce = True

    def _watch(self) -> None:
        """On every forward, since programs freeze, unfreeze and cast parameters as they go."""
        self._buckets = []
        for alike in _by_kind(param for param in reversed(list(self.module.parameters())) if param.requires_grad):
            filled = None
            for param in alike:
                if filled is None or (filled >= self.message_size and not self.delay_allreduce):
                    self._buckets.append([])
                    filled = 0
                self._buckets[-1].append(param)
                filled += param.numel()
                if param not in self._hooked:
                    hook = functools.partial(_on_gradient, weakref.ref(self))
                    self._hooked[param] = param.register_post_accumulate_grad_hook(hook)
        self._homes = {param: index for index, bucket in enumerate(self._buckets) for param in bucket}

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() == -1:  # Not activation checkpointing's second forward.
            self._awaited = None  # A backward that raised never finished.
            self._watch()
        return self.module(*inputs, **kwargs)

    def _arrived(self, param: Tensor) -> None:
        if self._disable_allreduce or param not in self._homes:
            return
        if self._awaited is None:
            self._awaited, self._sent, self._stale = list(map(set, self._buckets)), [], set()
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        home = self._homes[param]
        self._awaited[home].discard(param)
        if home < len(self._sent):  # Reentrant checkpointing reached a shared parameter again.
            self._stale.add(home)
        while not self.delay_allreduce and len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._sent.append(self._send(len(self._sent)))

    @torch.no_grad()
    def _send(self, index: int) -> tuple[list[Tensor], Tensor, Any] | None:
        params = [param for param in self._buckets[index] if param.grad is not None]
        grads: list[Any] = [param.grad for param in params]
        if not grads:
            return None
        wide = self.allreduce_always_fp32 and grads[0].itemsize == 2
        flat = grads[0].new_empty(sum(map(Tensor.numel, grads)), dtype=torch.float32 if wide else None)
        multi_tensor.scale(grads, 1 / self.gradient_predivide_factor, out=multi_tensor.unflatten(flat, grads))
        return params, flat, dist.all_reduce(flat, group=self._groups[index % len(self._groups)], async_op=True)

    @torch.no_grad()
    def _finish(self) -> None:
        sent = [*self._sent, *map(self._send, range(len(self._sent), len(self._buckets)))]
        for index in sorted(self._stale):
            sent[index] = self._send(index)
        self._awaited, self._sent, self.allreduce_buffers = None, [], []
        factor = self.gradient_predivide_factor / self.world_size if self.gradient_average else 1.0
        for params, flat, work in filter(None, sent):
            work.wait()
            grads: list[Any] = [param.grad for param in params]
            if not self.retain_allreduce_buffers:
                multi_tensor.scale(multi_tensor.unflatten(flat, grads), factor, out=grads)
                continue
            self.allreduce_buffers.append(flat.mul_(factor).to(grads[0].dtype))
            for param, view in zip(params, multi_tensor.unflatten(self.allreduce_buffers[-1], grads), strict=True):
                param.grad = view
