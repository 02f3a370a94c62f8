"""What lies between a feed-forward block's linear layers: bias, activation, gate and dropout."""

from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import fake, is_contiguous, same_shape, same_sizes, static
from torchweld._accelerate.steps.elementwise import activate, gate
from torchweld._accelerate.steps.linear import gated_linear, linear


def is_dropout(node: Any) -> bool:
    return is_step(node, activate) and node.kwargs["activation"] == "identity" and "bias" not in node.kwargs


def take_bias(graph: LayerGraph, producer: Any, consumer: Node) -> Node | None:
    """Removes a linear layer's bias, for its only consumer to add. That pass also sums the bias's gradient."""
    if not is_step(producer, linear) or producer.kwargs.get("relu") or not graph.feeds_only(producer, consumer):
        return None
    bias = producer.kwargs["bias"]
    producer.update_kwarg("bias", None)
    return bias


def _whole_of(first: Node, second: Node) -> Node | None:
    """The tensor of which these are the first and the second half."""
    split: Any = first.args[0] if ops.op_of(first) == ops.op_of(second) == "getitem" else None
    if split is None or second.args[0] is not split:
        return None
    whole: Any = ops.source_of(split) if ops.op_of(split) in ops.SPLITS else split
    if not ops.is_float(whole) or not is_contiguous(fake(whole)) or fake(whole).dim() != fake(first).dim():
        return None
    half, start = static(fake(first).shape[-1]), static(fake(whole).storage_offset())
    if half is None or start is None or static(fake(whole).shape[-1]) != 2 * half or fake(first).dim() < 2:
        return None
    places = [(static(fake(part).storage_offset()), static(fake(part).stride(-1))) for part in (first, second)]
    keeps_rows = same_sizes(fake(whole).shape[:-1], fake(first).shape[:-1])
    return whole if keeps_rows and places == [(start, 1), (start + half, 1)] else None


def gates(graph: LayerGraph) -> None:
    for node in graph.find("mul"):
        for activated, up in graph.operands(node, "mul", node) if ops.is_float(node) else ():
            if node._erased or not is_step(activated, activate) or not graph.feeds_only(activated, node):
                continue
            input = activated.kwargs["input"]
            if is_dropout(activated) or not (ops.is_float(up) and same_shape(up, input)):
                continue
            if is_contiguous(fake(node)):
                whole = _whole_of(input, up)
                joined = whole is not None and not whole.meta.get("overwritten") and graph.are_together(input, up, node)
                parts = {"input": whole, "up": None} if joined else {"input": input, "up": up}
                graph.swap(node, gate, **parts, activation=activated.kwargs["activation"], out_dtype=fake(node).dtype)


def activation_dropouts(graph: LayerGraph) -> None:
    for step in graph.steps(activate):
        before: Any = step.kwargs["input"]
        if is_dropout(step) and is_step(before, activate, gate) and not before.kwargs.get("p"):
            if graph.feeds_only(before, step):
                graph.swap(step, before.target, **before.kwargs, p=step.kwargs["p"]).meta["module"] = before.meta[
                    "module"
                ]


def biases(graph: LayerGraph) -> None:
    for step in graph.steps(activate):
        layer: Any = step.kwargs["input"]
        if not is_step(layer, linear) or not graph.feeds_only(layer, step):
            graph.note("dropout" if is_dropout(step) else "activation", step)
            continue
        feeds_layer = any(is_step(user, linear) for user in step.users)
        graph.note(
            "MLP" if feeds_layer else "dense + dropout" if is_dropout(step) else "dense + activation", layer, step
        )
        if step.kwargs["activation"] == "relu" and not step.kwargs.get("p") and not layer.kwargs.get("relu"):
            # In cuBLAS's epilogue a ReLU is free, and backward needs only its result.
            graph.swap(step, linear, **layer.kwargs, relu=True).meta["module"] = layer.meta["module"]
        elif bias := take_bias(graph, layer, step):
            graph.update(step, bias=bias)


def gated_layers(graph: LayerGraph) -> None:
    for step in graph.steps(linear):
        gated: Any = step.kwargs["input"]
        if is_step(gated, gate) and graph.feeds_only(gated, step) and not step.kwargs.get("relu"):
            graph.note("gated MLP", gated, step)
            parts = {name: gated.kwargs.get(name, 0.0) for name in ("input", "up", "activation", "p")}
            graph.swap(step, gated_linear, **{**step.kwargs, **parts})
    for step in graph.steps(gate):
        graph.note("gated activation", step)
