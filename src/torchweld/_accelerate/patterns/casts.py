"""Autocast's casts. A step writes the dtype that the next product wants, and one launch casts a layer's weights."""

import collections
import operator
from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import fake, is_contiguous, is_dense
from torchweld._accelerate.patterns.linears import is_weight
from torchweld._accelerate.steps.attention import attention, multi_head_context
from torchweld._accelerate.steps.linear import cast_weights, gated_linear, linear, project
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._accelerate.steps.norms import norm

_LAYERS = linear, project, gated_linear, adapted_layers
_MOVES = ops.VIEWS | {"contiguous", "roll"}


def _index_of(item: Any) -> int:
    return item.args[1]


def _wanted(node: Node, user: Node) -> Any:
    """The one dtype to which the user, and whatever takes its views, casts the node; None if any takes it as it is."""
    name = ops.op_of(user)
    if is_step(user, *_LAYERS, attention):
        data = [user.kwargs.get(key) for key in ("input", "up", "query", "key", "value")]
        weights = user.kwargs.get("weights", ()), user.kwargs.get("biases", ())
        others = [*weights[0], *weights[1], *(user.kwargs.get(key) for key in ("weight", "bias", "mask"))]  # type: ignore[misc]
        return user.kwargs["dtype"] if node in data and node not in others else None
    if is_step(user, multi_head_context):
        return fake(min(user.users, key=_index_of)).dtype if node in user.kwargs.values() else None
    if name in ops.CONVOLUTIONS | ops.PRODUCTS or ops.is_cast(user):
        return fake(user).dtype if ops.is_tensor(user) else None
    if name in _MOVES and ops.source_of(user) is node and not any(isinstance(arg, torch.dtype) for arg in user.args):
        wishes = {_wanted(user, next_user) for next_user in user.users}
        return wishes.pop() if len(wishes) == 1 and not user.meta.get("overwritten") else None
    return None


def narrow_results(graph: LayerGraph) -> None:
    for step in reversed(list(graph.steps())):
        if step.kwargs.get("out_dtype") != torch.float32:
            continue
        value = next((user for user in step.users if user.args[1] == 0), None) if step.target is norm else step
        if value is None or value.meta.get("overwritten"):
            continue
        wishes = {user: _wanted(value, user) for user in value.users}
        narrow = set(wishes.values()) & {torch.float16, torch.bfloat16}
        if len(narrow) != 1:
            continue
        dtype = narrow.pop()
        if set(wishes.values()) == {dtype}:
            graph.update(step, out_dtype=dtype)
            value.meta["example_value"] = fake(value).to(dtype)
        elif step.target is norm and is_contiguous(fake(value)):
            # After a post-norm block, the residual wants fp32 and the next product does not.
            graph.update(step, copy_dtype=dtype)
            copy = graph.result(step, 2, fake(value).to(dtype))
            value.replace_all_uses_with(
                copy, delete_user_cb={user for user in wishes if wishes[user] == dtype}.__contains__
            )


def _parameters(step: Node) -> tuple[Any, Any]:
    if is_step(step, project, adapted_layers):
        return step.kwargs["weights"], step.kwargs["biases"]
    return (step.kwargs["weight"],), (step.kwargs["bias"],)


def can_stack(step: Node) -> bool:
    """Whether the layers' weights have to be cast in any case, and can be cast into one matrix."""
    weights, biases = _parameters(step)
    dtypes = (
        {fake(node).dtype if node else None for node in weights},
        {fake(node).dtype if node else None for node in biases},
    )
    alike = len(dtypes[0]) == len(dtypes[1]) == 1 and step.kwargs["dtype"] not in dtypes[0] | dtypes[1]
    return alike and all(is_weight(node) and is_contiguous(fake(node)) for node in (*weights, *biases) if node)


def cast_weights_together(graph: LayerGraph) -> None:
    batches: dict[Any, list[Node]] = collections.defaultdict(list)
    for step in graph.steps(*_LAYERS):
        parameters = [node for group in _parameters(step) for node in group if node]
        sources = {(fake(node).dtype, fake(node).device) for node in parameters}
        if not step.kwargs.get("fp8") and len(sources) == 1 and fake(parameters[0]).dtype != step.kwargs["dtype"]:
            if all(is_weight(node) and is_dense(fake(node)) for node in parameters):
                batches[step.meta["region"], step.kwargs["dtype"], *sources].append(step)
    for (_, dtype, _), steps in batches.items():
        _cast_at_first(graph, steps, dtype)


def _cast_at_first(graph: LayerGraph, steps: list[Node], dtype: torch.dtype) -> None:
    first, groups = steps[0], []
    cast = graph.step(first, cast_weights, groups=(), dtype=dtype)

    def operand(group: tuple[Node | None, ...]) -> Node | None:
        if group[0] is None:
            return None
        groups.append(group)
        return graph.call(first, operator.getitem, cast, len(groups) - 1)

    for step in steps:
        weights, biases = _parameters(step)
        if all(graph.hoist(node, cast) for node in (*weights, *biases) if node):
            stacks = can_stack(step)
            parts = ([column] if stacks else [(node,) for node in column] for column in (weights, biases))
            graph.update(step, operands=tuple(tuple(map(operand, part)) for part in parts))
    cast.update_kwarg("groups", tuple(groups))
    graph.sweep([cast])
