"""Decides once for each mask whether and how a model's layers are packed."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.labels import scores_padding
from torchweld._accelerate.packing.tokens import LostGradients, Tokens, identity_of
from torchweld._accelerate.packing.visibility import Visibility, read_mask, without_padding

_FIXED_SHAPES = 2


class Plan(NamedTuple):
    tokens: Tokens
    ranges: Tensor


class Packer:
    """A decision lasts as long as its mask, so a checkpointed layer is recomputed as it ran."""

    def __init__(self, has_graphs: bool) -> None:
        self._has_graphs = has_graphs
        self._plans: dict[Any, Plan | str] = {}
        self._unpadded: dict[Any, Plan | None] = {}
        self._fixed_shapes: set[Any] = set()
        self._latest: Any = lambda: None
        self._lost: dict[torch.device, LostGradients] = {}
        self._stopped: str | None = None

    def plan(self, hidden: Tensor, mask: Tensor | None, is_causal: bool) -> Plan | None:
        """None if there is nothing to gain. Raises `Unpackable`."""
        if mask is None:
            return self._without_mask(hidden, is_causal)
        key = identity_of(mask), hidden.shape[:2]
        if (plan := self._plans.get(key)) is None:
            try:
                plan = self._from_mask(hidden, mask)
            except Unpackable as reason:
                plan = str(reason)
            self._plans[key] = plan
            weakref.finalize(mask.untyped_storage(), self._plans.pop, key, None).atexit = False
        if isinstance(plan, str):
            raise Unpackable(plan)
        return plan

    def _without_mask(self, hidden: Tensor, is_causal: bool) -> Plan | None:
        """Such a batch is packed only so that graphs need not be captured for every length."""
        shape = hidden.shape[0], hidden.shape[1]
        if len(self._fixed_shapes) < _FIXED_SHAPES:
            self._fixed_shapes.add(shape)
        if not self._has_graphs or shape in self._fixed_shapes or 0 in shape:
            return None
        if (key := (shape, is_causal, hidden.device)) not in self._unpadded:
            self._unpadded = {key: self._made(without_padding(*shape, is_causal), hidden.device)}
        return self._unpadded[key]

    def _from_mask(self, hidden: Tensor, mask: Tensor) -> Plan:
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Unpackable("the mask cannot be read while a whole step is being captured")
        visibility = read_mask(mask, hidden.shape[0], hidden.shape[1])
        if (lost := self._lost.get(hidden.device)) is not None and lost.flag.item():
            self._stopped = "the last batch's loss had a gradient at a padded position, which was lost"
        if self._stopped:
            raise Unpackable(self._stopped)
        if scores_padding(visibility):
            raise Unpackable("a label is scored from a padded position")
        return self._made(visibility, hidden.device)

    def _made(self, visibility: Visibility, device: torch.device) -> Plan:
        if device not in self._lost:
            self._lost[device] = LostGradients(device)
        # Layers with a sliding window have a mask of their own, and the same tokens.
        tokens = self._latest()
        if tokens is None or tokens.lost is not self._lost[device] or not np.array_equal(tokens.real, visibility.real):
            tokens = Tokens(visibility.real, self._lost[device])
            self._latest = weakref.ref(tokens)
        return Plan(tokens, visibility.ranges(tokens.count, device))
