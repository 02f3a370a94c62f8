"""Apex reorders channels with no example input, and torchweld's tracing needs one."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchweld.sparsity import permute_channels

_IMAGE_SIDE = 224
_MOST_FOR_EXHAUSTIVE = 2048


class InputRecorder:
    """A forward pre-hook that keeps the model's last arguments."""

    def __init__(self) -> None:
        self.example: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.example = tree_map_only(Tensor, Tensor.detach, (args, kwargs))

    def __getstate__(self) -> dict[str, Any]:
        return {"example": None}


def _implied_example(model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Only where the first layer settles what each axis means."""
    first = next(module for module in model.modules() if any(True for _ in module.parameters(recurse=False)))
    if isinstance(first, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return (first.weight.new_zeros(2, first.in_channels, *[_IMAGE_SIDE] * len(first.kernel_size)),), {}
    if isinstance(first, nn.Linear) and type(model) is nn.Sequential and model[0] is first:
        return (first.weight.new_zeros(2, first.in_features),), {}
    return None


def reorder_channels(model: nn.Module, weights: Collection[Tensor], recorder: InputRecorder) -> Any:
    """As in Apex, a model that cannot be traced is pruned in the order that it has."""
    example, chosen = recorder.example or _implied_example(model), set(weights)
    if example is None:
        warnings.warn("ASP keeps the channels' order: run the model once before pruning to reorder them", stacklevel=3)
        return None
    strategy = "exhaustive" if max(weight.shape[1] for weight in chosen) <= _MOST_FOR_EXHAUSTIVE else "swap"
    try:
        return permute_channels(model, *example, select=lambda _, weight: weight in chosen, strategy=strategy)
    except (RuntimeError, TypeError, AssertionError) as error:  # What export, or a wrong guess at the input, raises.
        reason = str(error).partition("\n")[0]
        warnings.warn(f"ASP keeps the channels' order, since it cannot trace the model: {reason}", stacklevel=3)
        return None
