"""Follows the batch and token dimensions through a layer, and rewrites it for one row of packed tokens.

Only operations that are known to treat each token by itself may touch a tensor that has tokens.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.formulas import POINTWISE
from torchweld._accelerate.graph.layer_graph import is_step
from torchweld._accelerate.graph.shapes import fake, formula_of, static
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.attention import packed_attention

_ELEMENTWISE = POINTWISE | ops.CASTS | {
    "contiguous", "clone", "detach", "abs", "clamp", "clamp_min", "clamp_max", "log", "log1p", "sin", "cos", "relu",
    "gelu", "silu", "elu", "mish", "softplus", "hardsigmoid", "where", "masked_fill", "maximum", "minimum", "eq", "ne",
    "lt", "le", "gt", "ge", "invert", "and", "or", "bool", "long", "int", "zeros_like", "ones_like",
}  # fmt: skip
# Each works along one dimension, which is the argument at this place.
_ALONG_ONE = dict.fromkeys(("softmax", "log_softmax", "sum", "mean", "var", "amax", "max", "sort", "cumsum"), 1)
_ALONG_ONE |= {"gather": 1, "scatter": 1, "topk": 2}
_MOVES = ops.PERMUTES | ops.SPLITS | {"getitem", "narrow", "select", "cat", "stack"}
_BATCH, _TOKENS = 10007, 10009  # Sizes by which to know the two dimensions again.


class Axes(NamedTuple):
    """Where a tensor has its sequences and their tokens, counted back from the end as broadcasting counts.

    With no `batch`, the two have been flattened into one.
    """

    batch: int | None
    tokens: int


def _mixes(node: Node) -> Unpackable:
    name = ops.op_of(node) or getattr(node.target, "__name__", str(node.target))
    return Unpackable(f"its {name} may mix positions")


class Follower:
    """
    Attributes:
        axes: Of each node that has tokens. The parts of a tuple have the same.
        tables: The tensors from elsewhere that vary by position, such as rotary tables, and which node takes each.
    """

    def __init__(self, hidden: Node) -> None:
        self._batch, self._length = (formula_of(size) for size in fake(hidden).shape[:2])
        self.axes: dict[Node, Axes] = {hidden: Axes(-3, -2)}
        self.tables: list[tuple[Node, Node, Axes]] = []
        for node in list(hidden.graph.nodes):
            with_tokens = [used for used in node.all_input_nodes if used in self.axes]
            if with_tokens and node.op != "output":
                if ops.is_in_place(node) or any(used.meta.get("overwritten") for used in with_tokens):
                    raise Unpackable("it changes its tokens in place")
                self.axes[node] = self._follow(node, with_tokens)

    def _follow(self, node: Node, with_tokens: list[Node]) -> Axes:
        name, source = ops.op_of(node), with_tokens[0]
        if is_step(node, packed_attention):
            if any(self.axes.get(node.kwargs[part]) != Axes(-4, -2) for part in ("query", "key", "value")):  # type: ignore[arg-type]
                raise Unpackable("it attends to something other than its own tokens")
            return Axes(-4, -2)
        if is_step(node):
            return self._follow_step(node, with_tokens)
        if node.target is operator.getitem and not ops.is_tensor(source):
            return self.axes[source]
        if name in _ELEMENTWISE and ops.is_tensor(node) and not (name == "where" and len(node.args) == 1):
            return self._broadcast(node, node.all_input_nodes)
        if name in ops.RESHAPES | {"expand"} and ops.is_tensor(node) and ops.source_of(node) is source:
            return self._reshape(node, source)
        if name in _MOVES and len(with_tokens) == len(node.all_input_nodes):
            return self._move(node, with_tokens)
        if name in _ALONG_ONE and len(with_tokens) == len(node.all_input_nodes):
            return self._along_last(node, with_tokens, _ALONG_ONE[name])
        raise _mixes(node)

    def _follow_step(self, node: Node, with_tokens: list[Node]) -> Axes:
        given = [node.kwargs.get(name) for name in getattr(node.target, "token_arguments", ())]
        operands = [operand for one in given for operand in (one if isinstance(one, tuple) else [one])]
        if not set(with_tokens) <= set(operands) or node.kwargs.get("sample_scale") is not None:
            raise _mixes(node)
        axes = self._broadcast(node, [operand for operand in operands if isinstance(operand, Node)])
        if max(axes.tokens, axes.batch or axes.tokens) >= -node.kwargs.get("dims", 1):  # type: ignore[operator]
            raise _mixes(node)
        return axes

    def _broadcast(self, node: Node, operands: list[Node]) -> Axes:
        axes, *others = {self.axes[operand] for operand in operands if operand in self.axes}
        if others:
            raise _mixes(node)
        for operand in operands:
            if operand not in self.axes and ops.is_tensor(operand):
                shape = fake(operand).shape
                if any(axis and -axis <= len(shape) and static(shape[axis]) != 1 for axis in axes):
                    self.tables.append((operand, node, axes))
        return axes

    def _reshape(self, node: Node, source: Node) -> Axes:
        """Also gives it the packed shape, in which the one size that is not known is that of the tokens."""
        before, after = ([formula_of(size) for size in fake(one).shape] for one in (source, node))
        expands, axes = ops.op_of(node) == "expand", self.axes[source]
        kept = all(axis is None or before[axis] == after[axis] for axis in axes) if expands else False
        found = axes if kept else None if expands else self._find_again(before, after, axes)
        if found is None or fake(source).dtype != fake(node).dtype:
            raise _mixes(node)
        shape = [{found.tokens: -1, found.batch: 1}.get(axis, after[axis]) for axis in range(-len(after), 0)]
        if not all(isinstance(size, int) for size in shape):
            raise _mixes(node)
        node.op, node.target = "call_method", "expand" if expands else "reshape"
        node.args, node.kwargs = (source, tuple(shape)), {}
        return found

    def _find_again(self, before: list[Any], after: list[Any], axes: Axes) -> Axes | None:
        """A dimension survives a reshape if one of its size has as many elements after it."""

        def find(size: Any, inner: Any) -> int | None:
            places = (axis for axis in range(-len(after), 0) if after[axis] == size)
            return next((axis for axis in places if math.prod(after[axis:][1:]) == inner), None)

        inner = math.prod(before[axes.tokens :][1:])
        batch_inner = inner * self._length if axes.batch is None else math.prod(before[axes.batch :][1:])
        batch, tokens = find(self._batch, batch_inner), find(self._length, inner)
        if batch is not None and tokens is not None:
            return Axes(batch, tokens)
        adjacent = batch_inner == inner * self._length or self._batch == 1
        flat = find(self._batch * self._length, inner) if adjacent else None
        return None if flat is None else Axes(None, flat)

    def _move(self, node: Node, with_tokens: list[Node]) -> Axes:
        """Runs it on empty tensors in which the two dimensions have sizes of their own."""
        marked = {}
        for used in with_tokens:
            shape = [static(size) for size in fake(used).shape]
            shape[self.axes[used].tokens] = _TOKENS
            if self.axes[used].batch is not None:
                shape[self.axes[used].batch] = _BATCH  # type: ignore[index]
            if None in shape:
                raise _mixes(node)
            marked[used] = torch.empty(shape, device="meta")  # type: ignore[arg-type]
        try:
            results = ops.run_on(node, marked)
        except (IndexError, RuntimeError):
            raise _mixes(node) from None
        found = set()
        for result in results if isinstance(results, tuple | list) else [results]:
            places = {size: axis - result.dim() for axis, size in enumerate(result.shape)}
            found.add((places.get(_BATCH), places.get(_TOKENS)))
        (batch, tokens), *others = found
        if others or tokens is None or (batch is None) != (self.axes[with_tokens[0]].batch is None):
            raise _mixes(node)
        return Axes(batch, tokens)

    def _along_last(self, node: Node, with_tokens: list[Node], place: int) -> Axes:
        rank, axes = fake(with_tokens[0]).dim(), self._broadcast(node, with_tokens)
        default = -1 if ops.op_of(node) in ("sort", "topk") else None
        dim = node.kwargs.get("dim", node.args[place] if len(node.args) > place else default)
        if dim not in (-1, rank - 1, (-1,), [-1]) or -1 in axes:
            raise _mixes(node)
        result = fake(node) if ops.is_tensor(node) else fake(node)[0]
        return Axes(*(axis and axis + rank - result.dim() for axis in axes))  # type: ignore[arg-type]
