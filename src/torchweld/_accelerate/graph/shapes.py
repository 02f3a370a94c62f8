"""Questions about the tensors that Dynamo expects at each node. Only `is_at_least` guards on a dynamic size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Order = tuple[int, ...]


def fake(node: Any) -> Any:
    return node.meta.get("example_value")


def formula_of(size: Any) -> Any:
    """An int, or for a dynamic size its expression."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_Integer else size.node.expr


def static(size: Any) -> int | None:
    return known if isinstance(known := formula_of(size), int) else None


def hint(size: Any) -> int:
    """Its value in the call that is being read. A size that depends on data counts as large."""
    if not isinstance(size, torch.SymInt):
        return size
    return 1 << 20 if size.node.hint is None else int(size.node.hint)


def is_at_least(size: Any, least: int) -> bool:
    """A call on the other side of `least` gets a graph of its own."""
    depends_on_data = isinstance(size, torch.SymInt) and size.node.hint is None
    return bool((hint(size) if depends_on_data else size) >= least)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(formula_of, first)) == list(map(formula_of, second))


def same_shape(first: Any, second: Any) -> bool:
    return same_sizes(fake(first).shape, fake(second).shape)


def memory_order(tensor: Tensor) -> Order:
    """Its dimensions from outermost to innermost."""
    wide = [dim for dim, size in enumerate(tensor.shape) if static(size) != 1]
    ordered = sorted(wide, key=lambda dim: -hint(tensor.stride(dim)))
    if ordered == wide:
        return tuple(range(tensor.dim()))
    return (*(dim for dim in range(tensor.dim()) if dim not in wide), *ordered)


def is_dense_in(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether `tensor.permute(order)` is contiguous."""
    expected = 1
    for dim in reversed(order):
        if hint(tensor.shape[dim]) != 1 and hint(tensor.stride(dim)) != expected:
            return False
        expected *= hint(tensor.shape[dim])
    return True


def is_dense(tensor: Tensor) -> bool:
    return is_dense_in(tensor, memory_order(tensor))


def is_contiguous(tensor: Tensor) -> bool:
    return is_dense_in(tensor, range(tensor.dim()))


def channels_last_order(dims: int) -> Order:
    return (0, *range(2, dims), 1)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and not is_contiguous(tensor) and is_dense_in(tensor, channels_last_order(4))


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def only_axis(vector: Tensor, like: Tensor) -> int | None:
    """The one dimension of `like` along which `vector` varies when it is broadcast."""
    if vector.dim() > like.dim():
        return None
    first = like.dim() - vector.dim()
    wide = [first + dim for dim, size in enumerate(vector.shape) if static(size) != 1]
    fits = len(wide) == 1 and formula_of(vector.shape[wide[0] - first]) == formula_of(like.shape[wide[0]])
    return wide[0] if fits else None
