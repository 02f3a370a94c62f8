"""Finds functions of one tensor that a model writes out by hand, such as its own RMSNorm or GELU.

Only smooth operations and constants may take part, so a formula that has a known function's values at many points is
that function, and has its gradient too. `detach`, `clamp` and `where` could hide a difference, and never take part.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, same_shape

POINTWISE = {
    "add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "tanh", "sigmoid", "erf",
    "exp", "to",
}  # fmt: skip
REDUCTIONS = {"mean", "sum", "var", "norm"}
_LONGEST = 24


class Formula(NamedTuple):
    source: Node
    nodes: list[Node]  # In the graph's order. The last is the result.

    def __call__(self, input: Tensor) -> Tensor:
        """Its value in float64."""
        values = {self.source: input}
        for node in self.nodes:
            values[node] = values[node.all_input_nodes[0]] if ops.is_cast(node) else ops.run_on(node, values)
        return values[self.nodes[-1]]

    def equals(self, function: Callable[[Tensor], Tensor], input: Tensor, tolerance: float) -> bool:
        actual, expected = self(input), function(input)
        return actual.shape == expected.shape and torch.allclose(actual, expected, tolerance, tolerance / 10)

    def constants(self) -> set[float]:
        return {value for node in self.nodes for value in (*node.args, *node.kwargs.values()) if type(value) is float}

    def uses(self, names: set[str]) -> list[Node]:
        return [node for node in self.nodes if ops.op_of(node) in names]


def formulas_ending_at(graph: LayerGraph, last: Node, allowed: set[str]) -> Iterator[Formula]:
    """Each formula of these operations whose result is `last` and has its source's shape, the longest first."""
    found: list[Formula] = []
    nodes: list[Node] = []
    frontier = {last}
    while len(nodes) < _LONGEST and _may_take_part(graph, node := max(frontier), last, allowed):
        nodes.insert(0, node)
        frontier = frontier - {node} | set(node.all_input_nodes)
        if len(frontier) == 1 and same_shape(source := max(frontier), last):
            # A trip through a narrower dtype is there to lose precision.
            dtypes = torch.float32, fake(source).dtype, fake(last).dtype
            if all(fake(node).dtype in dtypes for node in nodes):
                found.append(Formula(source, list(nodes)))
    return reversed(found)


def _may_take_part(graph: LayerGraph, node: Node, last: Node, allowed: set[str]) -> bool:
    name = ops.op_of(node)
    if (
        name not in allowed
        or (name == "to" and not ops.is_cast(node))
        or node.kwargs.keys() & {"rounding_mode", "dtype"}
    ):
        return False
    return ops.is_float(node) and all(map(ops.is_float, node.all_input_nodes)) and graph.are_together(node, last)
