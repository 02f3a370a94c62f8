"""Activations, torch's or written by hand, and dropout."""

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.formulas import POINTWISE, Formula, formulas_ending_at
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, memory_order
from torchweld._accelerate.steps.elementwise import activate
from torchweld._core.activations import ACTIVATIONS, leaky_relu

# Each has a derivative everywhere, so its values settle its gradient.
_WRITTEN = ("gelu", "gelu_tanh", "quick_gelu", "silu", "squared_relu")


def _name_of(node: Node) -> str | None:
    name = ops.op_of(node)
    if name == "gelu":
        call = ops.bind(node, "input", approximate="none")
        return call and {"none": "gelu", "tanh": "gelu_tanh"}.get(call.approximate)
    if name == "leaky_relu":
        call = ops.bind(node, "input", negative_slope=0.01, inplace=False)
        return leaky_relu(call.negative_slope) if call and ops.is_number(call.negative_slope) else None
    if name == "hardtanh":
        call = ops.bind(node, "input", min_val=-1.0, max_val=1.0, inplace=False)
        return "relu6" if call and (call.min_val, call.max_val) == (0, 6) else None
    return name if ops.bind(node, "input", inplace=False) else None


def torch_activations(graph: LayerGraph) -> None:
    for node in graph.find("gelu", "relu", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish", "sigmoid"):
        if ops.is_float(node) and ops.is_float(input := ops.source_of(node)) and fake(node).dim() > 0:
            if name := _name_of(node):
                graph.swap(node, activate, input=input, activation=name, out_dtype=fake(node).dtype)


def _written_name(formula: Formula) -> str | None:
    if not formula.uses({"tanh", "sigmoid", "erf", "exp", "relu"}) or len(formula.nodes) < 2:
        return None
    near = torch.linspace(-9, 9, 181, dtype=torch.float64, device="cpu")
    points = torch.cat([near, near / 1e3, near * 30])
    # A ReLU of anything but the input itself could bend anywhere between the points.
    inputs = {ops.source_of(node) for node in formula.uses({"relu"})} - {formula.source}
    if not all(ops.is_cast(node) and node.args[0] is formula.source for node in inputs):
        return None
    return next((name for name in _WRITTEN if formula.equals(ACTIVATIONS[name], points, 1e-6)), None)


def written_activations(graph: LayerGraph) -> None:
    for node in graph.find("mul", "div", "pow", "square", backwards=True):
        for formula in formulas_ending_at(graph, node, POINTWISE | {"relu"}):
            if fake(node).dim() > 0 and (name := _written_name(formula)):
                graph.swap(node, activate, input=formula.source, activation=name, out_dtype=fake(node).dtype)
                break


def dropouts(graph: LayerGraph) -> None:
    for node in graph.find("dropout"):
        call = ops.bind(node, "input", p=0.5, training=True, inplace=False)
        if call and call.training is True and ops.is_number(call.p) and ops.is_float(node) and fake(node).dim() > 0:
            graph.swap(node, activate, input=call.input, activation="identity", out_dtype=fake(node).dtype, p=call.p)


def in_memory_order(graph: LayerGraph) -> None:
    """The kernels want contiguous tensors, so a step on a channels-last image sees it as pixels of channels."""
    for step in graph.steps(activate):
        order = memory_order(fake(step))
        if list(order) != sorted(order):
            input = graph.permuted(step, step.kwargs["input"], order)  # type: ignore[arg-type]
            turned = graph.step(step, activate, fake(step).permute(order), **{**step.kwargs, "input": input})
            graph.replace_permuted(step, turned, order)
