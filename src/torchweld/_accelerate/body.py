"""Cuts a program into a prologue, which always runs as Python, and a body, which a CUDA graph can stand for."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import is_step
from torchweld._accelerate.graph.shapes import fake
from torchweld._accelerate.rehearsal import rehearsed_at_first

# Nothing in their names says that they write to buffers.
_WITH_RUNNING_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant"}


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def is_argument(node: Node) -> bool:
    """Whether it is an input that comes with the call, and not from the module or a global."""
    return node.op == "placeholder" and node.meta["is_argument"]


def extract(graph: Graph, inputs: Sequence[Node], nodes: Collection[Node], outputs: Any) -> Any:
    """A function of the inputs that runs these nodes, in the graph's order."""
    part = Graph()
    copies = {node: part.placeholder(f"{node.name}_input") for node in inputs}
    for node in graph.nodes:
        if node in nodes and node not in copies:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(torch.fx.node.map_arg(tuple(outputs), copies.__getitem__))
    return GraphModule(graph.owning_module or torch.nn.Module(), part).forward


def _runs_outside(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _runs_outside(node.args[0])
    return is_step(node) and hasattr(node.target, "runs_outside_graphs")


def _may_update_statistics(node: Node) -> bool:
    return node.kwargs.get("training") is True or ops.op_of(node) in _WITH_RUNNING_STATISTICS


def _obstacle(inputs: Sequence[Node], nodes: Collection[Node], outputs: Sequence[Any]) -> str | None:
    """Why no CUDA graph can stand for these nodes."""
    given = {ops.storage_of(node) for node in inputs if ops.is_tensor(node)}
    if any(node.meta.get("overwritten") for node in inputs if is_argument(node)):
        return "it writes to an argument"
    if not all(map(ops.is_tensor, outputs)) or any(ops.storage_of(node) in given for node in outputs):
        return "it returns a size, or a view of one of its inputs"
    if any(getattr(node.target, "__name__", "") == "_set_grad_enabled" for node in nodes):
        return "it turns gradients on or off"
    values = [fake(node) for node in (*inputs, *nodes)]
    if len({value.device for value in values if isinstance(value, Tensor)}) > 1:
        return "it has tensors on several devices"
    return None


class Body:
    """
    Attributes:
        prologue: From the program's inputs to the body's.
        run: From those to the outputs.
        weights: The places of the inputs that stay at one address from call to call: parameters, buffers and the like.
        arguments: The places of the other tensors, which a graph has to be given copies of.
        numbers: The places of the sizes.
        obstacle: Why no CUDA graph can stand for it, if none can.
        has_effects: Whether it writes to a buffer, so that running it once more would show.
    """

    def __init__(self, graph: Graph, outside: Iterable[Node] = (), first: Sequence[Node] = ()) -> None:
        """`outside` goes to the prologue with its ancestors. `first` leads the body's inputs."""
        placeholders = graph.find_nodes(op="placeholder")
        outputs: Any = graph.output_node().args[0]
        before = ancestors([*outside, *filter(_runs_outside, graph.nodes)]) | set(placeholders)
        inside = [node for node in graph.nodes if node not in before and node.op != "output"]
        used = {used for node in (*inside, graph.output_node()) for used in node.all_input_nodes}
        inputs = [*first, *(node for node in graph.nodes if node in before and node in used and node not in first)]
        self.prologue = extract(graph, placeholders, before, inputs)
        self.run = rehearsed_at_first(extract(graph, inputs, set(inside), outputs))
        stays = [_runs_outside(node) or (node.op == "placeholder" and not is_argument(node)) for node in inputs]
        is_tensor = [ops.is_tensor(node) or _runs_outside(node) for node in inputs]
        self.weights = [index for index in range(len(inputs)) if is_tensor[index] and stays[index]]
        self.arguments = [index for index in range(len(inputs)) if is_tensor[index] and not stays[index]]
        self.numbers = [index for index in range(len(inputs)) if not is_tensor[index]]
        self.obstacle = _obstacle(inputs, inside, outputs) if self.arguments else "it takes no tensor"
        self.has_effects = any(map(_may_update_statistics, inside)) or any(
            node.meta.get("overwritten") for node in inputs
        )
