"""Bounds how many rows have a label, without making the GPU wait for the host."""

import torch
from torch import Tensor

_IGNORED = -100
_WORTH_GATHERING = 0.95  # The share of rows above which gathering them costs more than it saves.


class LabelCount:
    """Starts counting before the forward. The host reads the count at the loss, with the forward queued behind it.

    Args:
        bounds_targets: The loss is known to take these labels, or fewer. If not, its own targets are counted.
    """

    def __init__(self, labels: Tensor, bounds_targets: bool) -> None:
        self._count = (labels != _IGNORED).sum().to("cpu", non_blocking=labels.is_cuda)
        self._arrived = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None
        self._bounds_targets = bounds_targets

    def bound(self, target: Tensor, ignore_index: int) -> int | None:
        """At least how many of the loss's targets count, or None where every row should be computed."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if ignore_index != _IGNORED or int(self._count) >= _WORTH_GATHERING * len(target):
            return None
        return int(self._count if self._bounds_targets else (target != ignore_index).sum())


def start_count(labels: Tensor, bounds_targets: bool) -> LabelCount | None:
    """None inside a compiled or a captured graph, whose shapes cannot follow a count."""
    if torch.compiler.is_compiling() or (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return LabelCount(labels, bounds_targets)
