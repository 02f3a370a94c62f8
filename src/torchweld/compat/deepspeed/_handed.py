"""The arguments of a `step` that is handed its gradients, which DeepSpeed shares with Apex's earlier optimizers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchweld._core.checks import check_placed
from torchweld._engine.settings import Group


class Handed(NamedTuple):
    param: Tensor
    grad: Tensor
    output: Tensor | None  # It gets a copy of the new weight.
    norm: float | None  # Still scaled.


def _by_group(name: str, given: Any, groups: Sequence[Group]) -> list[list[Any]]:
    """One flat list serves all the groups' parameters in order."""
    sizes = [len(group["params"]) for group in groups]
    given = [None] * len(groups) if given is None else list(given)
    if any(isinstance(item, Tensor) for item in given) or len(given) != len(groups):
        if len(given) != sum(sizes):
            raise ValueError(f"{name} must hold {sum(sizes)} tensors or {len(groups)} lists, got {len(given)} items")
        rest = iter(given)
        return [[next(rest) for _ in range(size)] for size in sizes]
    lists = [[None] * size if items is None else list(items) for items, size in zip(given, sizes, strict=True)]
    if list(map(len, lists)) != sizes:
        raise ValueError(f"{name} must hold lists of sizes {sizes}, got {list(map(len, lists))}")
    return lists


def _shaped(name: str, tensor: Tensor | None, param: Tensor) -> Any:
    if tensor is None:
        return None
    if tensor.is_sparse:
        raise RuntimeError(f"{name} must be dense: sparse gradients are not supported")
    tensor = tensor.view(param.shape) if tensor.shape != param.shape and tensor.numel() == param.numel() else tensor
    check_placed(f"each of {name}", tensor, param.shape, param.device)
    return tensor


def handed(groups: Sequence[Group], grads: Any, output_params: Any, grad_norms: Any) -> list[list[Handed]]:
    """Each group's parameters that have a gradient, handed or their own. A norm is a group's, or a tensor's."""
    norms = [None] * len(groups) if grad_norms is None else list(grad_norms)
    if len(norms) != len(groups):
        raise ValueError(f"grad_norms must hold an item for each of the {len(groups)} groups, got {len(norms)}")
    number = functools.cache(lambda norm: None if norm is None else float(norm))  # Reading a tensor syncs.
    lists = _by_group("grads", grads, groups), _by_group("output_params", output_params, groups), norms
    result: list[list[Handed]] = []
    for group, given, outputs, norm in zip(groups, *lists, strict=True):
        result.append([])
        limited = (group.get("max_grad_norm") or 0) > 0
        each = norm if isinstance(norm, list | tuple) else [norm] * len(given)
        for param, grad, output, own_norm in zip(group["params"], given, outputs, each, strict=True):
            if (grad := _shaped("grads", param.grad if grad is None else grad, param)) is None:
                continue
            if limited and own_norm is None:
                raise TypeError("with max_grad_norm above zero, step needs grad_norms")
            output = _shaped("output_params", output, param)
            result[-1].append(Handed(param, grad, output, number(own_norm) if limited else None))
    return result


def clipped_scale(scale: float, norm: float | None, limit: float) -> float:
    """What a gradient is divided by, to unscale and clip it."""
    return float(scale) * (1.0 if norm is None else max(1.0, (norm / float(scale) + 1e-6) / limit))
