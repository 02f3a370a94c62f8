"""Follows a tensor's last dimension through slices, concatenations, sums and products, one channel at a time.

Each channel comes out as a polynomial in the channels of earlier tensors. That tells a rotary embedding, or the two
halves of one tensor, however they are spelled.
"""

import collections
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, same_sizes, static

Atom = tuple[Node, int]  # One channel of one tensor.
Channel = dict[frozenset[Atom], int]  # The coefficient of each product of atoms.
_ARITHMETIC = ("add", "sub", "mul")


def term(*atoms: Atom, sign: int = 1) -> Channel:
    return {frozenset(atoms): sign}


def _add(first: Channel, second: Channel) -> Channel:
    total = collections.Counter(first)
    total.update(second)
    return dict(total)


def _negate(channel: Channel) -> Channel:
    return {atoms: -sign for atoms, sign in channel.items()}


def _multiply(first: Channel, second: Channel) -> Channel:
    ((left, left_sign),), ((right, right_sign),) = first.items(), second.items()
    return {} if left == right else {left | right: left_sign * right_sign}


class ChannelAlgebra:
    """Attributes:
    seen: The channels of every tensor that it followed on the way to `last`.
    """

    def __init__(self, graph: LayerGraph, last: Node) -> None:
        self._graph, self._last = graph, last
        self.seen: dict[Node, list[Channel]] = {}

    def channels(self, node: Node, arithmetic: bool = True) -> Any:
        """A vector of channels, or None if their count is dynamic. A tensor that it cannot follow stands for itself."""
        if fake(node).dim() == 0 or (width := static(fake(node).shape[-1])) is None:
            return None
        found = self._follow(node, 1, arithmetic)
        if found is None or (not arithmetic and len({atom[0] for one in found for atom in next(iter(one))}) > 1):
            found = np.array([term((node, index)) for index in range(width)], dtype=object)
        self.seen[node] = list(found)
        return found

    def slice_of(self, before: Node, tensor: Node, start: int, width: int) -> Node:
        """These channels of the tensor, by the model's own slice if it has one."""
        wanted = [term((tensor, start + index)) for index in range(width)]
        own = [node for node, found in self.seen.items() if found == wanted]
        if own:
            return min(own)
        return self._graph.view(before, "narrow", tensor, -1, start, width)

    def _array(self, node: Any, trailing: int, arithmetic: bool) -> Any:
        if not ops.is_float(node) or not 1 <= trailing <= fake(node).dim():
            return None
        return self.channels(node, arithmetic) if trailing == 1 else self._follow(node, trailing, arithmetic)

    def _follow(self, node: Node, trailing: int, arithmetic: bool) -> Any:
        """The last `trailing` dimensions as an array of channels. Pairs of channels take two."""
        name, shape = ops.op_of(node), [static(size) for size in fake(node).shape[-trailing:]]
        if not name or None in shape or not self._graph.are_together(node, self._last):
            return None
        source = ops.source_of(node)
        if name in _ARITHMETIC:
            return self._combine(node, name, shape) if arithmetic and trailing == 1 else None
        if name in ("cat", "stack") and (call := ops.bind(node, "tensors", dim=0)):
            parts = [self._array(part, trailing - (name == "stack"), arithmetic) for part in call.tensors]
            if call.dim not in (-1, fake(node).dim() - 1) or any(part is None for part in parts):
                return None
            return (np.stack if name == "stack" else np.concatenate)(parts, -1)
        split = source if name == "getitem" and ops.op_of(source) in ops.SPLITS else None
        if split is not None:
            source = ops.source_of(split)
        if not ops.is_float(source) or (split is not None and not self._graph.are_together(split, self._last)):
            return None
        before = trailing + fake(source).dim() - fake(node).dim()
        if before < 1 or not same_sizes(fake(source).shape[:-before], fake(node).shape[:-trailing]):
            return None
        keeps_values = ops.is_cast(node) and fake(node).dtype in (torch.float32, fake(self._last).dtype)
        if not (keeps_values or name in ops.RESHAPES or name in ("contiguous", "neg", "getitem", "repeat_interleave")):
            return None
        if (array := self._array(source, before, arithmetic and name != "getitem")) is None:
            return None
        if name == "neg":
            return np.frompyfunc(_negate, 1, 1)(array)
        if name in ("getitem", "repeat_interleave"):
            return _select(array, node, split, source, shape)
        return array.reshape(shape) if fake(source).dtype == fake(node).dtype or keeps_values else None

    def _combine(self, node: Node, name: str, shape: list[Any]) -> Any:
        operands = [self._array(operand, 1, name != "mul") for operand in node.args]
        if node.kwargs or len(operands) != 2 or any(part is None or list(part.shape) != shape for part in operands):
            return None
        if name == "sub":
            operands[1] = np.frompyfunc(_negate, 1, 1)(operands[1])
        return np.frompyfunc(_multiply if name == "mul" else _add, 2, 1)(*operands)


def _select(array: Any, node: Node, split: Node | None, source: Node, shape: list[Any]) -> Any:
    """Runs a node that picks channels on their numbers. The other dimensions, which it must keep, get a size of 2."""
    leading = [2] * (fake(source).dim() - array.ndim)
    numbers = torch.arange(2 ** len(leading) * array.size).view(*leading, *array.shape)
    if (split or node).all_input_nodes != [source]:
        return None
    try:
        picked = ops.run_on(node, {split: ops.run_on(split, {source: numbers})} if split else {source: numbers})
    except (IndexError, RuntimeError):
        return None
    if list(picked.shape) != leading + shape:
        return None
    rows = picked.reshape(2 ** len(leading), picked.numel() >> len(leading))
    within = rows - torch.arange(len(rows))[:, None] * array.size
    if not (within == within[0]).all() or not ((within >= 0) & (within < array.size)).all():
        return None
    return array.ravel()[within[0].numpy()].reshape(shape)
