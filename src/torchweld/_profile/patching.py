"""Puts the profiler's code into torch's own paths for a while, unseen by torch.compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def uncompiled(*, callees_too: bool) -> Callable[[_Function], _Function]:
    """Dynamo starts no graph in this function. Unlike `torch.compiler.disable`, it breaks none that runs through it."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT)

    def mark(function: _Function) -> _Function:
        frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark
