"""The softmax of attention that is written out, with the scale and the mask before it and the dropout after."""

from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, same_shape
from torchweld._accelerate.patterns.feed_forward import is_dropout
from torchweld._accelerate.steps.attention import softmax


def _peel(graph: LayerGraph, node: Node, user: Node, name: str) -> tuple[Node, Any] | None:
    """The scores and the other operand, if the node adds a mask to them or multiplies them by a number."""
    for scores, other in graph.operands(node, name, user) if graph.feeds_only(node, user) else ():
        fits = ops.is_float(other) and fake(other).dim() > 0 if name == "add" else ops.is_number(other)
        if fits and ops.is_float(scores) and same_shape(scores, node):
            return scores, other
    return None


def attention_softmaxes(graph: LayerGraph) -> None:
    for node in graph.find("softmax"):
        call = ops.bind(node, "input", "dim", _stacklevel=3, dtype=None)
        # With fewer dimensions it is a router's or a classifier's, and too small to gain.
        if not (call and ops.is_float(node) and ops.is_float(call.input) and fake(node).dim() >= 3):
            continue
        if call.dim not in (-1, fake(node).dim() - 1):
            continue
        scores, user, parts = call.input, node, {}
        for name, part in (("add", "mask"), ("mul", "scale")):
            if found := _peel(graph, scores, user, name):
                user, (scores, parts[part]) = scores, found
        last = node
        if ops.is_cast(after := graph.only_user(last)) and fake(last).dtype == torch.float32:
            last = after
        if is_dropout(after := graph.only_user(last)):
            last, parts["p"] = after, after.kwargs["p"]
        graph.note("softmax", node)
        graph.swap(last, softmax, input=scores, out_dtype=fake(last).dtype, **parts).meta["module"] = node.meta[
            "module"
        ]
        if not node._erased:
            graph.erase(node)
