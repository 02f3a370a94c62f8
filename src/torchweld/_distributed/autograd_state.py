"""What a gradient hook can learn about the backward pass that it runs in. Torch has no public calls for this."""

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

backward_id = torch._C._current_graph_task_id


def after_backward(callback: Any) -> None:
    """Runs `callback` when the innermost running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def enclosing_node() -> Any:
    """The outermost Function that started this pass from its own backward, as a reentrant checkpoint does, or None."""
    frames = (frame for frame in _frames(sys._getframe(1)) if frame.f_globals is vars(torch.autograd.function))
    nodes = [node for frame in frames if isinstance(node := frame.f_locals.get("self"), BackwardCFunction)]
    return nodes[-1] if nodes else None


def running_graph() -> set[Any]:
    """The nodes of every running backward pass. On a GPU, hooks run in another thread than the one that started it."""
    frames = itertools.chain.from_iterable(map(_frames, sys._current_frames().values()))
    calls = (frame for frame in frames if frame.f_code is torch.autograd.graph._engine_run_backward.__code__)
    outputs = itertools.chain.from_iterable(call.f_locals["t_outputs"] for call in calls)
    found: set[Any] = set()
    pending = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def is_custom(node: Any) -> bool:
    """Whether the node comes from a Function in Python or C++, whose backward may do anything."""
    return isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction"
