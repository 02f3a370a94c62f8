"""Whatever leaves our steps for torch's ops, or leaves the layer, has the strides that torch would have given it.

A node is `loose` if its step may lay its result out in another way. That stays if only steps and products see it.
"""

from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import fake, inverse, is_contiguous, memory_order
from torchweld._accelerate.patterns.casts import can_stack
from torchweld._accelerate.steps.attention import attention, multi_head_context, rotary
from torchweld._accelerate.steps.elementwise import add_residual, gate
from torchweld._accelerate.steps.layout import restride
from torchweld._accelerate.steps.linear import gated_linear, linear, project
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._accelerate.steps.norms import norm

# Their results are contiguous or loose, however their inputs are laid out.
_INDIFFERENT = linear, project, gated_linear, adapted_layers, gate, attention, multi_head_context, rotary


def _final_users(node: Node, views: list[Node]) -> list[tuple[Node, Node]]:
    """What takes the node or its views, and which of them. `views` collects the calls of `view` on the way."""
    found = []
    for user in node.users:
        name = ops.op_of(user)
        follows = name in ops.VIEWS or ops.is_cast(user)
        if follows and ops.source_of(user) is node and not (name == "view" and isinstance(user.args[-1], torch.dtype)):
            views += [user] * (name == "view")
            found += _final_users(user, views)
        else:
            found.append((node, user))
    return found


def _hides_layout(node: Node, user: Node) -> bool:
    if node.meta.get("overwritten") or ops.is_in_place(user):
        return False
    if is_step(user, norm):
        return "residual" in user.kwargs or not user.kwargs.get("keeps_layout") or is_contiguous(fake(node))
    if is_step(user, add_residual):
        return user.kwargs["residual" if user.kwargs["residual_first"] else "input"] is not node
    return is_step(user, *_INDIFFERENT) or ops.op_of(user) in ops.PRODUCTS - {"einsum"} | {"contiguous"}


def _loosen(nodes: list[Node]) -> list[Node] | None:
    """Lets the nodes have any strides, if nothing can tell. Returns what takes them."""
    views: list[Node] = []
    uses = [use for node in nodes for use in _final_users(node, views)]
    if any(view.op != "call_method" for view in views) or not all(_hides_layout(*use) for use in uses):
        return None
    for view in views:
        view.target = "reshape"
    for _, user in uses:
        if is_step(user, norm):
            user.update_kwarg("keeps_layout", False)
    return [user for _, user in uses]


def torch_strides(graph: LayerGraph) -> None:
    for step in graph.steps(project):
        parts = [user for user in step.users if user.args[1] != -1]
        if len(step.kwargs["widths"]) > 1 and (step.kwargs.get("one_product") or can_stack(step)):  # type: ignore[arg-type]
            if (users := _loosen(parts)) is not None:
                # One product is faster. But a part that is kept for backward keeps all of them.
                graph.update(step, one_product=not any(is_step(user, rotary, norm) for user in users))
    for node in list(graph.fx.nodes):
        if node.meta.pop("loose", False) and _loosen([node]) is None:
            order: Any = memory_order(fake(node))
            fixed = graph.step(node.next, restride, fake(node), input=node, order=order, inverse=inverse(order))
            graph.replace(node, fixed)
