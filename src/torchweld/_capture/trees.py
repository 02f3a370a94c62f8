"""Nested containers of tensors: those that torch's pytree knows, and also any mapping, dataclass or namespace."""

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

# The children's names, the children, and what makes a container of the same kind from other children.
_Opened = tuple[Hashable, Iterable[Any], Callable[[list[Any]], Any]]


def _with_items(mapping: Mapping[Any, Any], values: list[Any]) -> Mapping[Any, Any]:
    items = dict(zip(mapping, values, strict=True))
    if not isinstance(mapping, dict) and not isinstance(getattr(mapping, "data", None), dict):
        return items  # A copy of an unknown mapping might share its contents with the original.
    rebuilt: Any = copy.copy(mapping)
    for key, value in items.items():
        rebuilt[key] = value
    return rebuilt


def _with_fields(record: Any, names: tuple[str, ...], values: list[Any]) -> Any:
    rebuilt = copy.copy(record)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(rebuilt, name, value)  # It may be frozen.
    return rebuilt


def _open(node: Any) -> _Opened | None:
    kind = type(node)
    if kind is tuple or kind is list:
        return None, node, kind
    if issubclass(kind, Tensor | int | float | str | type):
        return None
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return None, node, kind._make
    if issubclass(kind, Mapping):
        return tuple(node), node.values(), functools.partial(_with_items, node)
    if known := pytree.SUPPORTED_NODES.get(kind):
        children, context = known.flatten_fn(node)
        return repr(context), children, lambda values: known.unflatten_fn(values, context)
    if kind is types.SimpleNamespace or dataclasses.is_dataclass(kind):
        names = tuple(vars(node) if hasattr(node, "__dict__") else (field.name for field in dataclasses.fields(node)))
        return names, [getattr(node, name) for name in names], functools.partial(_with_fields, node, names)
    return None


def describe(tree: Any, describe_leaf: Callable[[Any], Any]) -> Any:
    """The tree as nested tuples, which are equal if the containers are alike and the leaves' descriptions are equal."""
    if (opened := _open(tree)) is None:
        return describe_leaf(tree)
    return type(tree), opened[0], *[describe(child, describe_leaf) for child in opened[1]]


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    describe(tree, found.append)
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of the containers, with the function's result in each tensor's place."""
    if (opened := _open(tree)) is None:
        return function(tree) if isinstance(tree, Tensor) else tree
    return opened[2]([map_tensors(function, child) for child in opened[1]])
