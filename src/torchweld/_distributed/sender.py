"""Decides when buckets of gradients are sent, so that all ranks issue their collectives in one order.

A bucket fills at different points of backward on ranks that use different parameters. If the model has collectives of
its own, as `SyncBatchNorm` does, a bucket could come before one of them on one rank and after it on another. So each
rank keeps one rule: buckets go in their order, and only after the last other collective of the backward pass.

A rank sends early only where it knows that none is to come: the graph has only torch's own nodes, or an earlier pass
that began in the same way issued none. Otherwise its buckets wait for the end of backward. Ranks may differ in this.
"""

import dataclasses
import functools
import itertools
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweld._core.collectives import Group, collectives_issued, stacked_over_ranks
from torchweld._distributed import autograd_state

_HOOKS = WeakIdKeyDictionary()  # By parameter: its hook and its sender. A new sender takes it over from an old one.
_SENDERS: "weakref.WeakValueDictionary[int, BucketSender]" = weakref.WeakValueDictionary()  # Oldest first.
_SERIALS = itertools.count()


def check_replicated(params: Sequence[Tensor], groups: Iterable[Group]) -> None:
    """Raises unless every rank of the groups has parameters like these. Every rank must call it."""
    facts = [(param.shape, param.dtype, getattr(param, "_torchweld_own_tables", None)) for param in params]
    digest = zlib.crc32(repr(facts).encode())
    for group in groups if params else ():
        if (stacked_over_ranks(torch.tensor(digest, device=params[0].device), group) != digest).any():
            raise ValueError(
                "every rank must have parameters of the same shapes and dtypes, in the same order. "
                "Leave out ShardedEmbeddingTables, which differ from rank to rank"
            )


@dataclasses.dataclass
class _Round:
    """One sending of every bucket. Each backward pass outside `no_sync` is one round."""

    backward: int | None = None  # The outermost pass's id. A pass inside another does not know it.
    awaited: list[set[Tensor]] | None = None  # By bucket. None while all buckets wait for the end of backward.
    sent: int = 0
    start: Hashable = None  # The first parameter to get a gradient, and the collectives since the last round.
    collectives: int | None = None  # If buckets wait: how many had been issued at the first gradient.
    node_hooks: dict[Any, Any] = dataclasses.field(default_factory=dict)


def _on_gradient(sender: "weakref.ref[BucketSender]", param: Tensor) -> None:
    if (alive := sender()) is not None:
        alive._arrived(param)


def _sender_of(param: Tensor) -> "BucketSender | None":
    return _HOOKS[param][1]() if param in _HOOKS else None


def _end_backward(backward: int) -> None:
    """Several senders, such as two optimizers, finish in the order in which they were made."""
    senders = [sender for sender in list(_SENDERS.values()) if sender._round and sender._round.backward == backward]
    if len(senders) == 1:  # Each one's buckets are other collectives to the rest.
        senders[0]._learn()
    for sender in senders:
        sender.finish_round()


class BucketSender:
    """A subclass calls `watch`, and gives `_send`.

    Attributes:
        syncs: If False, backward leaves the gradients with their parameters.
        overlaps: If False, no bucket is sent before backward ends.
        settled: Whether a round has finished since the last gradient arrived.
    """

    syncs = overlaps = True
    settled = False

    def __init__(self) -> None:
        self._members: Sequence[Sequence[Tensor]] = []
        self._bucket_of: dict[Tensor, int] = {}
        self._overlaps_after: dict[Hashable, bool] = {}  # By how a pass begins: whether no collective follows.
        self._collectives: int | None = None  # How many had been issued at the end of the last round.
        self._round: _Round | None = None
        _SENDERS[next(_SERIALS)] = self

    def _send(self, index: int) -> None:
        """Starts one bucket's collective, whichever of its parameters have gradients."""
        raise NotImplementedError

    def _before_round(self) -> None:
        """The last chance to call `watch`."""

    def watch(self, buckets: Sequence[Sequence[Tensor]]) -> None:
        """Takes each bucket's parameters, in the order in which the buckets are sent."""
        self._members = buckets
        self._bucket_of = {param: index for index, members in enumerate(buckets) for param in members}
        for param in self._bucket_of:
            if param.requires_grad and _sender_of(param) is not self:
                if param in _HOOKS:
                    _HOOKS[param][0].remove()
                hook = functools.partial(_on_gradient, weakref.ref(self))
                _HOOKS[param] = param.register_post_accumulate_grad_hook(hook), weakref.ref(self)

    def drop_round(self) -> None:
        """Forgets an open round, which a backward pass that raised leaves behind."""
        for handle in self._round.node_hooks.values() if self._round else ():
            handle.remove()
        self._round = None

    def finish_round(self) -> None:
        """Sends every bucket that the open round has not. With no open round, it sends them all."""
        current = self._round or self._open_round()
        while current.sent < len(self._members):
            self._send_next(current)
        self.drop_round()
        self.settled, self._collectives = True, collectives_issued()

    def _open_round(self) -> _Round:
        self.drop_round()
        self._before_round()
        self._round = _Round()
        return self._round

    @torch.no_grad()
    def _send_next(self, current: _Round) -> None:
        self._send(current.sent)
        current.sent += 1

    def _arrived(self, param: Tensor) -> None:
        self.settled = False
        if not self.syncs or param not in self._bucket_of:
            return
        current = self._round
        if current is None or current.backward != autograd_state.backward_id():
            if (node := autograd_state.enclosing_node()) is not None:
                self._wait_for(node, current := current or self._open_round())
            else:
                self._join_backward(current := self._open_round())
                self._plan_overlap(current, param)
        if (index := self._bucket_of[param]) < current.sent:  # A second gradient, from a pass inside this one.
            current.sent, current.awaited = 0, None
        if current.awaited is not None:
            current.awaited[index].discard(param)
            while current.sent < len(self._members) and not current.awaited[current.sent]:
                self._send_next(current)

    def _join_backward(self, current: _Round) -> None:
        if current.backward != (backward := autograd_state.backward_id()):
            current.backward = backward
            autograd_state.after_backward(functools.partial(_end_backward, backward))

    def _wait_for(self, node: Any, current: _Round) -> None:
        """A reentrant checkpoint hides its graph, and a later one may add to any gradient. So all buckets wait."""
        self._overlaps_after[current.start] = False
        current.awaited = current.start = None
        if node not in current.node_hooks:
            current.node_hooks[node] = node.register_hook(lambda *_: self._join_backward(current))

    def _plan_overlap(self, current: _Round, first: Tensor) -> None:
        """Lets buckets go as they fill, if the rest of this backward pass is known to issue no other collective."""
        if not self.overlaps or (issued := collectives_issued()) is None:
            return
        # A model that starts to communicate, as a norm does after `train()`, also changes forward's count.
        current.start = id(first), None if self._collectives is None else issued - self._collectives
        if current.start not in self._overlaps_after:
            self._overlaps_after[current.start] = self._graph_is_local()
        if self._overlaps_after[current.start]:
            current.awaited = [{param for param in members if param.requires_grad} for members in self._members]
        else:
            current.collectives = issued

    def _graph_is_local(self) -> bool:
        nodes = autograd_state.running_graph()
        if not nodes or any(map(autograd_state.is_custom, nodes)):
            return False
        return {_sender_of(node.variable) for node in nodes if hasattr(node, "variable")} <= {self, None}

    def _learn(self) -> None:
        current = self._round
        if current and current.start and current.collectives == collectives_issued():
            self._overlaps_after[current.start] = True
