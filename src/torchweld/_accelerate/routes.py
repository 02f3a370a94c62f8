"""Lets the recomputation of a checkpointed layer take the route that its forward took.

A layer runs as a graph or as it is written, and the two keep other tensors and draw other dropout masks. The route can
change between a forward and its backward, if a hook is added or removed. Autograd numbers its nodes in the order of
their making, so the node that asks for a recomputation tells which forward it belongs to.
"""

import bisect

import torch

from torchweld._core.versions import saved_tensor_hooks

_LONGEST = 64


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


class Routes:
    def __init__(self) -> None:
        self._starts: list[int] = []  # The first node of each run of forwards that took one route.
        self._reasons: list[str | None] = []
        self._last_forward = -1

    def record(self, reason: str | None) -> None:
        """Call it before a forward, with the reason why it will run as written, or None."""
        # A reentrant checkpoint runs the forward inside an autograd function, whose node is made just before.
        reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if not reentrant and saved_tensor_hooks() is None:
            return
        now = torch.autograd._get_sequence_nr()
        if not self._reasons or (self._reasons[-1] is None) != (reason is None):
            start = min(self._last_forward, now - 1) if reentrant else now
            self._starts = [*self._starts[-_LONGEST:], max([start, *self._starts[-1:]])]
            self._reasons = [*self._reasons[-_LONGEST:], reason]
        self._last_forward = now

    def recall(self) -> tuple[bool, str | None]:
        """In backward: whether a forward is on record, and the reason that was recorded for it."""
        node = torch._C._current_autograd_node()
        if not self._reasons or node is None:
            return False, None
        return True, self._reasons[max(bisect.bisect_right(self._starts, node._sequence_nr()) - 1, 0)]
