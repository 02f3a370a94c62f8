"""Linear layers: `F.linear`, GPT-2's `addmm`, and a product with a parameter."""

from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, same_sizes, static
from torchweld._accelerate.steps.linear import linear


def is_weight(node: Any) -> bool:
    """Whether it is one of the graph's inputs, or a view of one."""
    while ops.op_of(node) in ops.VIEWS and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return isinstance(node, Node) and node.op == "placeholder"


def _fits(node: Node, input: Any, matrix: Any, bias: Any) -> bool:
    if not all(map(ops.is_float, (node, input, matrix))) or fake(matrix).dim() != 2 or fake(input).dim() == 0:
        return False
    if not all(map(static, fake(matrix).shape)):
        return False
    return bias is None or (ops.is_float(bias) and same_sizes(fake(bias).shape, fake(node).shape[-1:]))


def linear_layers(graph: LayerGraph) -> None:
    for node in graph.find("linear"):
        if (call := ops.bind(node, "input", "weight", bias=None)) and _fits(node, call.input, call.weight, call.bias):
            graph.swap(node, linear, **vars(call), dtype=fake(node).dtype)
    for node in graph.find("addmm", "matmul"):
        adds = ops.op_of(node) == "addmm"
        call = ops.bind(node, "bias", "input", "matrix") if adds else ops.bind(node, "input", "matrix")
        if call and _fits(node, call.input, call.matrix, vars(call).get("bias")) and is_weight(call.matrix):
            last, input = _without_flattening(graph, node, call.input)
            weight = graph.permuted(node, call.matrix, (1, 0))
            graph.swap(last, linear, input=input, weight=weight, bias=vars(call).get("bias"), dtype=fake(node).dtype)


def _without_flattening(graph: LayerGraph, node: Node, input: Node) -> tuple[Node, Node]:
    """The product's result and input, outside the reshapes that make the input a matrix and back."""
    user = graph.only_user(node)
    if ops.is_row_reshape(input) and ops.is_row_reshape(user):
        whole = ops.source_of(input)
        if graph.are_together(input, node) and same_sizes(fake(whole).shape[:-1], fake(user).shape[:-1]):
            return user, whole
    return node, input
