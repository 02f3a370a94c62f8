"""Keeps an optimizer's buckets from one step to the next, for as long as they still describe its tensors."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchweld._core.sharding import local
from torchweld._core.versions import layout_guard
from torchweld._engine.bucket import Bucket
from torchweld._engine.tables import addresses_of, capturing

State = dict[Any, dict[str, Any]]


def _values(state: State) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, state.values())))


class Plan:
    """Users move, replace and free parameters, gradients and state, so each step checks every one.

    Every loop over plain tensors here runs in C: with thousands of small tensors, this is most of a step's time.
    """

    def __init__(self) -> None:
        self._buckets: list[Bucket] = []
        self._params: Sequence[Tensor] = []
        self._structure: Any = None
        self._same_layouts: Callable[..., bool] = layout_guard([])
        self._addresses: tuple[list[int], list[int]] = [], []
        self._grad_addresses: list[int] = []
        self._plain = False

    def reuse(self, params: list[Tensor], grads: list[Tensor], state: State, structure: Any) -> list[Bucket] | None:
        """The last step's buckets, if that step had plain, dense tensors and nothing has changed since."""
        try:
            holds = self._plain and self._holds(params, params, grads, _values(state), structure)
        except TypeError:  # The state has gained a value that is not a tensor.
            return None
        return self._buckets if holds else None

    def renew(
        self, params: list[Tensor], grads: list[Tensor], state: State, structure: Any, build: Callable[[], list[Bucket]]
    ) -> list[Bucket]:
        """`params` are those with gradients. `build` makes new buckets, and any state that is missing."""
        if capturing():  # Its tables are filled only when the graph runs.
            return build()
        shards, grads = list(map(local, params)), list(map(local, grads))
        if self._holds(params, shards, grads, self._local_state(state), structure):
            return self._buckets
        self._structure, self._buckets = None, []
        buckets = build()
        if not all(bucket.on_kernels for bucket in buckets):  # The reference's columns would keep tensors alive.
            return buckets
        kept = self._local_state(state)
        self._buckets, self._params, self._structure = buckets, params, structure
        self._same_layouts = layout_guard(shards + grads)
        self._addresses = addresses_of(shards), addresses_of(kept)
        self._grad_addresses = addresses_of(grads)
        self._plain = all(map(operator.is_, shards, params)) and len(kept) == len(_values(state))
        return buckets

    def _holds(
        self, params: list[Tensor], shards: list[Tensor], grads: list[Tensor], kept: list[Tensor], structure: Any
    ) -> bool:
        """Whether the buckets are still right. It points them at gradients that have only moved."""
        if structure != self._structure or capturing() or not all(map(operator.is_, params, self._params)):
            return False
        if not self._same_layouts(*shards, *grads):
            return False
        grad_addresses = addresses_of(grads)  # Before the state's, while the gradients are still in the CPU's cache.
        if (addresses_of(shards), addresses_of(kept)) != self._addresses:
            return False
        if grad_addresses != self._grad_addresses:
            for bucket in self._buckets:
                bucket.move("grad", grad_addresses)
            self._grad_addresses = grad_addresses
        return True

    @staticmethod
    def _local_state(state: State) -> list[Tensor]:
        return [local(value) for value in _values(state) if isinstance(value, Tensor)]
