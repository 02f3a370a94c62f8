"""A layer's graph, with the rules that keep an edit from changing what the layer does.

A pattern replaces some of torch's nodes by a *step*: a call, with keywords only, of a function in `steps`. Later
patterns grow steps by absorbing their neighbours. Two facts from `prepare` decide what may be touched:

- A node's `region` counts the changes of grad mode and autocast before it. Work never moves between regions.
- A node is `overwritten` if a later node writes to its memory. A step never takes such a value, because it may read it
  later than torch did, or keep it for backward.
"""

import collections
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.shapes import fake, formula_of, inverse, static
from torchweld._accelerate.options import Options

# Only these are removed when nothing uses them. Any other node may have an effect, or draw random numbers.
_PURE = ops.VIEWS | ops.CASTS | ops.PRODUCTS | {
    "add", "sub", "rsub", "mul", "div", "floordiv", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "tanh",
    "sigmoid", "erf", "exp", "relu", "mean", "sum", "var", "norm", "cat", "stack", "repeat_interleave", "contiguous",
    "clone", "size", "shape", "numel",
}  # fmt: skip


def is_step(node: Any, *functions: Callable[..., Any]) -> bool:
    """Whether the node calls one of these functions, or with none given, any step."""
    return isinstance(node, Node) and (node.target in functions if functions else "step" in node.meta)


def module_of(*nodes: Node) -> str:
    """The path, within the layer, of the innermost module that holds all these nodes."""
    levels = zip(*(node.meta["module"] for node in nodes), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def module_path(node: Node) -> list[str]:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    source = re.sub(r"\._modules\b", "", stack[-1][0]) if stack else ""
    return re.findall(r"\w+", source.partition("]")[2])


class LayerGraph:
    """
    Attributes:
        fused: For each module's path within the layer, the kinds of block that patterns found there.
        declined: For each such path, what an option asked for and does not get there, and why.
    """

    def __init__(self, graph: Graph, options: Options) -> None:
        self.fx, self.options = graph, options
        self.declined: dict[str, str] = {}
        self.fused: dict[str, list[str]] = collections.defaultdict(list)
        sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(fake(node), torch.SymInt)]
        self._sizes = {formula_of(fake(node)): node for node in sizes}

    def find(self, *names: str, backwards: bool = False) -> Iterator[Node]:
        """Torch's nodes of these operations that a pattern may replace."""
        for node in list(self.fx.nodes)[:: -1 if backwards else 1]:
            if not node._erased and ops.op_of(node) in names and self.is_movable(node):
                yield node

    def steps(self, *functions: Callable[..., Any]) -> Iterator[Node]:
        for node in list(self.fx.nodes):
            if not node._erased and is_step(node, *functions):
                yield node

    def is_movable(self, node: Node) -> bool:
        return not ops.is_in_place(node) and not any(used.meta.get("overwritten") for used in node.all_input_nodes)

    def are_together(self, *nodes: Node) -> bool:
        """Whether one step may do the work of all these nodes."""
        return len({node.meta["region"] for node in nodes}) == 1 and all(map(self.is_movable, nodes))

    def feeds_only(self, producer: Any, consumer: Node) -> bool:
        """Whether the consumer may absorb the producer, whose result then ceases to exist."""
        if not isinstance(producer, Node) or list(producer.users) != [consumer]:
            return False
        uses: list[Node] = []
        torch.fx.node.map_arg((consumer.args, consumer.kwargs), uses.append)
        return uses.count(producer) == 1 and self.are_together(producer, consumer)

    def only_user(self, node: Node) -> Any:
        """The node that may absorb this one, if there is one."""
        user = next(iter(node.users), None)
        return user if user is not None and self.feeds_only(node, user) else None

    def operands(self, node: Any, name: str, user: Node) -> list[Any]:
        """A sum's or a product's two operands in either order, or a difference's; none if the node is not `name`."""
        if ops.op_of(node) != name or len(node.args) != 2 or node.kwargs or not self.are_together(node, user):
            return []
        return [node.args] if name == "sub" else [node.args, node.args[::-1]]

    def note(self, kind: str, *nodes: Node) -> None:
        """Tells the report that these nodes made a block of this kind."""
        if kind not in (kinds := self.fused[module_of(*nodes)]):
            kinds.append(kind)

    def call(self, before: Node, target: Any, *args: Any, value: Any = None, **kwargs: Any) -> Node:
        """A new node, in the region and module of the one that it precedes. A string names a tensor's method."""
        with self.fx.inserting_before(before):
            node = self.fx.create_node(
                "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
            )
        node.meta.update(region=before.meta["region"], module=before.meta["module"], example_value=value)
        return node

    def step(self, before: Node, function: Callable[..., Any], value: Any = None, /, **kwargs: Any) -> Node:
        node = self.call(before, function, value=value)
        node.kwargs, node.meta["step"] = kwargs, True
        return node

    def view(self, before: Node, target: Any, *args: Any) -> Node:
        """A new node whose expected value comes from running it."""
        node = self.call(before, target, *args)
        with torch.no_grad():
            node.meta["example_value"] = ops.run_on(node, {used: fake(used) for used in node.all_input_nodes})
        return node

    def result(self, step: Node, index: int, value: Any) -> Node:
        """One result of a step that has several."""
        node = self.call(step.next, operator.getitem, step, index, value=value)
        node.meta.update(region=step.meta["region"], module=step.meta["module"])
        return node

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        new.meta.update({mark: True for mark in ("overwritten", "loose") if old.meta.get(mark)})
        if not old.users:
            self.erase(old)

    def swap(self, old: Node, function: Callable[..., Any], /, **kwargs: Any) -> Node:
        """Replaces a node by a step with the same result."""
        new = self.step(old, function, fake(old), **kwargs)
        self.replace(old, new)
        return new

    def update(self, step: Node, /, **kwargs: Any) -> None:
        before = step.all_input_nodes
        step.kwargs = {**step.kwargs, **kwargs}
        self.sweep(before)

    def erase(self, node: Node) -> None:
        used = node.all_input_nodes
        self.fx.erase_node(node)
        self.sweep(used)

    def sweep(self, nodes: Sequence[Node]) -> None:
        """Erases those of the nodes that have become useless, and what only they used."""
        for node in nodes:
            pure = ops.op_of(node) in _PURE and not ops.is_in_place(node) and "out" not in node.kwargs
            if not node._erased and not node.users and (pure or is_step(node)):
                self.erase(node)

    def hoist(self, node: Node, before: Node) -> bool:
        """Makes a value exist before a node, if it does already or is only a view of one that does."""
        if node < before:
            return True
        if ops.op_of(node) not in ops.VIEWS or not self.are_together(node, before):
            return False
        if movable := all(self.hoist(used, before) for used in node.all_input_nodes):
            before.prepend(node)
        return movable

    def permuted(self, before: Node, node: Node, order: Sequence[int]) -> Node:
        """`node.permute(order)`. Two permutations in a row cancel."""
        if (earlier := ops.permutation_of(node)) and self.are_together(node, before):
            return self.permuted(before, node.all_input_nodes[0], [earlier[dim] for dim in order])
        return node if list(order) == sorted(order) else self.view(before, "permute", node, tuple(order))

    def replace_permuted(self, old: Node, new: Node, order: Sequence[int]) -> None:
        """Replaces a node by one that computes `old.permute(order)`."""
        self.replace(old, self.permuted(old, new, inverse(order)))

    def as_vector(self, before: Node, node: Node) -> Node:
        """A tensor that varies along one dimension, without the others."""
        while ops.op_of(node) in ops.RESHAPES and self.are_together(node, before):
            if fake(ops.source_of(node)).dtype != fake(node).dtype:
                break
            node = ops.source_of(node)
        return node if fake(node).dim() == 1 else self.view(before, "flatten", node)

    def size(self, before: Node, size: Any) -> Node | int | None:
        """A size computed from the graph's inputs alone; None if it depends on data."""
        return self._compute(before, formula_of(size)) if static(size) is None else static(size)

    def _compute(self, before: Node, formula: Any) -> Any:
        if formula.is_Integer:
            return int(formula)
        if formula in self._sizes:
            return self._sizes[formula]
        combine = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "FloorDiv": operator.floordiv}
        if type(formula).__name__ not in combine:
            return None
        total, *terms = (self._compute(before, term) for term in formula.args)
        for term in terms:
            if total is None or term is None:
                return None
            total = self.call(before, combine[type(formula).__name__], total, term)
        return total
