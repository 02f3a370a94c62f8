"""Query, key and value, or gate and up: several linear layers on one input, or one layer whose result is cut up."""

import collections
import math
from typing import Any, NamedTuple

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, module_of
from torchweld._accelerate.graph.shapes import fake, hint, inverse, is_contiguous, memory_order, static
from torchweld._accelerate.patterns.fp8_choice import stands_apart
from torchweld._accelerate.steps.linear import linear, project


class _Part(NamedTuple):
    """A view of a layer's result that has all of its rows, and a run of its columns."""

    start: int
    width: int
    node: Node


def _count(node: Node) -> int:
    return math.prod(map(hint, fake(node).shape))


def _pieces(graph: LayerGraph, node: Node, layer: Node) -> list[Node] | None:
    """The first views of the layer's result that hold only some of it; None if anything takes it whole."""
    found: list[Node] = []
    for user in node.users:
        if ops.op_of(user) not in ops.VIEWS - {"expand"} or not graph.are_together(user, layer):
            return None
        if ops.is_tensor(user) and not fake(user)._is_view():
            return None
        deeper = [user] if ops.is_tensor(user) and _count(user) < _count(layer) else _pieces(graph, user, layer)
        if deeper is None:
            return None
        found += deeper
    return found


def _as_part(node: Node, layer: Node) -> _Part | None:
    value, row = fake(node), fake(layer).shape[-1]
    start, rows = static(value.storage_offset()), _count(layer) // row
    if start is None or value.dtype != fake(layer).dtype or _count(node) % rows or node.meta.get("overwritten"):
        return None
    width, expected = _count(node) // rows, 1
    for dim in reversed(memory_order(value)):
        if static(value.shape[dim]) != 1:
            expected = row if expected == width else expected
            if hint(value.stride(dim)) != expected or (expected < row and static(value.shape[dim]) is None):
                return None
            expected *= hint(value.shape[dim])
    return _Part(start, width, node)


def joined_projections(graph: LayerGraph) -> None:
    """Autograd would join the parts' gradients in a copy, or by summing tensors that are mostly zeros."""
    for step in graph.steps(linear):
        if step.kwargs.get("relu") or _count(step) == 0 or not is_contiguous(fake(step)):
            continue
        found = [_as_part(node, step) for node in _pieces(graph, step, step) or ()]
        parts = sorted(part for part in found if part is not None)
        ends = [0, *(part.start + part.width for part in parts)]
        if len(parts) < max(len(found), 2) or ends != [*(part.start for part in parts), fake(step).shape[-1]]:
            continue
        orders = [memory_order(fake(part.node)) for part in parts]
        shapes = [
            tuple(graph.size(step, fake(part.node).shape[dim]) for dim in order)
            for part, order in zip(parts, orders, strict=True)
        ]
        if any(None in shape for shape in shapes):
            continue
        joined = _project(graph, [step], [part.width for part in parts])
        graph.update(joined, one_product=True)
        graph.note("joined projections", step)
        for index, (part, order, shape) in enumerate(zip(parts, orders, shapes, strict=True)):
            result = graph.result(joined, index, fake(step).narrow(-1, part.start, part.width))
            shaped = graph.call(part.node, "view", result, shape, value=fake(part.node).permute(order))
            graph.replace(part.node, graph.permuted(part.node, shaped, inverse(order)))


def _project(graph: LayerGraph, layers: list[Node], widths: list[int]) -> Node:
    first = layers[0].kwargs
    step = graph.step(
        layers[0], project, input=first["input"], weights=tuple(layer.kwargs["weight"] for layer in layers),
        biases=tuple(layer.kwargs["bias"] for layer in layers), widths=tuple(widths), dtype=first["dtype"],
        relu=first.get("relu", False),
    )  # fmt: skip
    step.meta.update(paths=[module_of(layer) for layer in layers], without_fp8=layers[0].meta.get("without_fp8"))
    return step


def as_projections(graph: LayerGraph, layers: list[Node]) -> Node:
    """Replaces linear layers on one input by one step, at the place of the first."""
    step = _project(graph, layers, [fake(layer).shape[-1] for layer in layers])
    for index, layer in enumerate(layers):
        graph.replace(layer, graph.result(step, index, fake(layer)))
    return step


def sibling_projections(graph: LayerGraph) -> None:
    """They share the input's cast, and their products sum its gradient, which saves autograd's passes."""
    families: dict[Any, list[Node]] = collections.defaultdict(list)
    for step in graph.steps(linear):
        if not step.kwargs.get("relu"):
            kind = step.kwargs["dtype"], step.meta["region"], stands_apart(graph, step, step)
            families[step.kwargs["input"], kind].append(step)
    for first, *others in families.values():
        ready = [layer for layer in others if all(graph.hoist(used, first) for used in layer.all_input_nodes)]
        if ready:
            graph.note("shared input", first, *ready)
            as_projections(graph, [first, *ready])
