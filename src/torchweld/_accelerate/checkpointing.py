"""Lets a layer that checkpoints itself, as those of transformers do, still be read whole.

Its `forward` hands the real work to a checkpoint function that it finds on the module. That `forward` runs as written,
and the work that it hands over is what Dynamo reads.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

_FUNCTION = "_gradient_checkpointing_func"


def checkpoints_itself(module: Module) -> bool:
    members = vars(module)
    if not (members.get("gradient_checkpointing") and module.training and torch.is_grad_enabled()):
        return False
    code = getattr(type(module).forward, "__code__", None)
    return _FUNCTION in members and code is not None and _FUNCTION in code.co_names


def forward_around(module: Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside the checkpoint, `run(module, args, kwargs, function)` takes the place of `function(module, ...)`."""
    members = vars(module)
    checkpoint = members[_FUNCTION]

    def intercept(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        members[_FUNCTION] = checkpoint
        if not (isinstance(work, functools.partial) and len(work.args) == 1 and work.args[0] is module):
            return checkpoint(work, *args, **kwargs)
        return checkpoint(lambda *args, **more: run(module, args, work.keywords | more, work.func), *args, **kwargs)

    members[_FUNCTION] = intercept
    try:
        return module.forward(*args, **kwargs)
    finally:
        members[_FUNCTION] = checkpoint
