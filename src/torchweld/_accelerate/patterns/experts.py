"""A mixture's experts, which arrive as two marks with the model's own gate between them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.experts.marks import DOWN, UP
from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.formulas import POINTWISE, Formula
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, static
from torchweld._accelerate.steps.experts import experts_down, experts_up, routed_experts
from torchweld._ops.dense.experts.reference import Gate

_SLICES = {"getitem", "chunk", "split", "contiguous", "to"}
_CLAMPS = {"clamp", "clip", "clamp_max"}
_BENDS = _CLAMPS | {"relu"}
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "squared_relu", "sigmoid")
# None of these can have a gradient that is not the derivative of its values.
_IN_A_GATE = POINTWISE | _SLICES | _BENDS | {"silu", "gelu"}


def _gate_formula(graph: LayerGraph, up: Node, down: Node) -> Formula | None:
    """What lies between the marks, if it depends on nothing else and nothing else depends on it."""
    nodes: set[Node] = set()
    waiting: list[Any] = [down.args[0]]
    while waiting:
        if (node := waiting.pop()) is up or node in nodes:
            continue
        name = ops.op_of(node)
        if name not in _IN_A_GATE or node.kwargs.keys() & {"rounding_mode", "dtype", "out"}:
            return None
        if name == "to" and not (ops.is_cast(node) and fake(node).dtype in (torch.float32, fake(up).dtype)):
            return None
        nodes.add(node)
        waiting += node.all_input_nodes
    is_closed = all(user in nodes or user is down for node in (up, *nodes) for user in node.users)
    regions = {node.meta["region"] for node in (up, down, *nodes)}
    if not nodes or not is_closed or len(regions) > 1 or not all(map(graph.is_movable, nodes)):
        return None
    return Formula(up, sorted(nodes))


def _numbers(nodes: list[Node]) -> set[float]:
    values: list[Any] = [value for node in nodes for value in (*node.args, *node.kwargs.values())]
    return {float(value) for value in values if ops.is_number(value)}


def _bends_where_it_says(formula: Formula, node: Any) -> bool:
    """A clamp or a ReLU of anything but the projection itself could bend where no trial looks."""
    while node is not formula.source and ops.op_of(node) in _SLICES | _BENDS:
        node = ops.source_of(node)
    return node is formula.source


def _candidates(formula: Formula) -> Iterator[Gate]:
    limits = {abs(bound) for bound in _numbers(formula.uses(_CLAMPS))} - {math.inf}
    if len(limits) > 1 or 0 in limits or not all(_bends_where_it_says(formula, node) for node in formula.uses(_BENDS)):
        return
    limit = max(limits, default=None)
    alphas = sorted(alpha for alpha in _numbers(formula.uses({"mul"})) if 0 < alpha < math.inf)
    activations = [*((name, 1.0) for name in _ACTIVATIONS), *(("silu", alpha) for alpha in alphas)]
    offsets = [0.0, *sorted(_numbers(formula.uses({"add"})))]
    for interleaved, (activation, alpha), offset in itertools.product((False, True), activations, offsets):
        yield Gate(activation, interleaved, alpha, limit, offset)


def _known_gate(formula: Formula) -> Gate | None:
    width, inner = (static(fake(node).shape[1]) for node in (formula.source, formula.nodes[-1]))
    if inner is None or width != 2 * inner:
        return None
    generator, reach = torch.Generator().manual_seed(0), 3 * max([10.0, *_numbers(formula.uses(_CLAMPS)) - {math.inf}])
    scales = torch.tensor([1e-3, 1.0, 4.0, reach], dtype=torch.float64, device="cpu").repeat(1 + 512 // width)
    points = torch.randn(len(scales), width, generator=generator, dtype=torch.float64, device="cpu") * scales[:, None]
    values = formula(points)
    matches = (gate for gate in _candidates(formula) if torch.allclose(values, gate(points), 1e-6, 1e-7))
    return next(matches, None) if values.shape == (len(points), inner) else None


def _unchanging(graph: LayerGraph, mark: Node, *names: str) -> dict[str, Any]:
    """The mark's arguments by these names. Backward needs them as they were, so any that get changed are copied."""
    return {
        name: graph.view(mark, "clone", value) if isinstance(value, Node) and value.meta.get("overwritten") else value
        for name, value in zip(names, mark.args, strict=True)
        if name
    }


def mixtures(graph: LayerGraph) -> None:
    marks = (graph.fx.find_nodes(op="call_function", target=target) for target in (UP, DOWN))
    for up, down in zip(*marks, strict=True):
        formula = _gate_formula(graph, up, down)
        if formula is not None and (gate := _known_gate(formula)):
            graph.note("experts", up, down)
            first = _unchanging(graph, up, "input", "experts", "gate_up_weight", "gate_up_bias", "dtype")
            second = _unchanging(graph, down, "", "", "weights", "down_weight", "down_bias", "")
            graph.swap(down, routed_experts, **first, **second, gate=tuple(gate))
            for node in (*reversed(formula.nodes), up):
                if not node._erased:
                    graph.erase(node)
        else:
            graph.note("experts' products", up, down)
            graph.swap(up, experts_up, **_unchanging(graph, up, "input", "experts", "weight", "bias", "dtype"))
            names = "hidden", "experts", "weights", "weight", "bias", "dtype"
            graph.swap(down, experts_down, **_unchanging(graph, down, *names))
