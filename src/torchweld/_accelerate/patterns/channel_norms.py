"""Batch norm, frozen batch norm and group norm, with the residual sum and the activation that follow them."""

from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import (
    channels_last_order,
    fake,
    is_contiguous,
    is_dense_in,
    memory_order,
    only_axis,
    same_shape,
)
from torchweld._accelerate.steps.elementwise import activate
from torchweld._accelerate.steps.images import batch_norm, channel_affine, group_norm

_KINDS: dict[Any, str] = {batch_norm: "BatchNorm", group_norm: "GroupNorm", channel_affine: "frozen BatchNorm"}


def is_image(node: Any) -> bool:
    """Whether it has a dimension of channels, which is first or last in memory."""
    if not ops.is_float(node) or (dims := fake(node).dim()) < 2:
        return False
    return is_contiguous(fake(node)) or (dims > 3 and is_dense_in(fake(node), channels_last_order(dims)))


def _are_numbers(*values: Any) -> bool:
    return all(ops.is_number(value) and value >= 0 for value in values)


def batch_and_group_norms(graph: LayerGraph) -> None:
    for node in graph.find("batch_norm"):
        call = ops.bind(
            node, "input", "running_mean", "running_var", weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
        )
        # `torch.batch_norm` has the same name, and takes its arguments in another order.
        if (
            node.target is not torch.batch_norm
            and call
            and is_image(call.input)
            and _are_numbers(call.momentum, call.eps)
        ):
            if fake(node).dtype == fake(call.input).dtype and isinstance(call.training, bool):
                graph.note(_KINDS[batch_norm], node)
                graph.swap(node, batch_norm, **vars(call))
    for node in graph.find("group_norm"):
        call = ops.bind(node, "input", "num_groups", weight=None, bias=None, eps=1e-5, cudnn_enabled=True)
        if call and ops.is_float(call.input) and ops.is_float(node) and _are_numbers(call.num_groups, call.eps):
            graph.note(_KINDS[group_norm], node)
            options = {"groups": call.num_groups, "eps": call.eps, "out_dtype": fake(node).dtype}
            graph.swap(node, group_norm, input=call.input, weight=call.weight, bias=call.bias, **options)


def _frozen_parts(graph: LayerGraph, scale: Node, shift: Node, user: Node) -> dict[str, Any] | None:
    """Reads `scale = weight * rsqrt(variance + eps)` and `shift = bias - mean * scale`."""
    for weight, root in graph.operands(scale, "mul", user):
        total = ops.source_of(root) if ops.op_of(root) == "rsqrt" and graph.are_together(root, user) else None
        for variance, eps in graph.operands(total, "add", user):
            for bias, product in graph.operands(shift, "sub", user):
                for mean, factor in graph.operands(product, "mul", user):
                    vectors = {"weight": weight, "bias": bias, "mean": mean, "variance": variance}
                    if factor is not scale or not _are_numbers(eps):
                        continue
                    if all(ops.is_float(node) and same_shape(node, scale) for node in vectors.values()):
                        if not (fake(mean).requires_grad or fake(variance).requires_grad):
                            return {name: graph.as_vector(user, node) for name, node in vectors.items()} | {"eps": eps}
    return None


def frozen_batch_norms(graph: LayerGraph) -> None:
    for node in graph.find("add"):
        for product, shift in graph.operands(node, "add", node):
            for input, scale in graph.operands(product, "mul", node):
                if node._erased or not (is_image(input) and ops.is_float(scale) and ops.is_float(shift)):
                    continue
                if only_axis(fake(scale), fake(input)) == 1 and same_shape(scale, shift) and ops.is_float(node):
                    if parts := _frozen_parts(graph, scale, shift, node):
                        graph.note(_KINDS[channel_affine], node)
                        graph.swap(node, channel_affine, input=input, out_dtype=fake(node).dtype, **parts)


def _can_wait(step: Node) -> bool:
    """Whether it may update its running statistics later than torch would. Nothing else may look at them."""
    statistics: Any = step.kwargs.get("running_mean"), step.kwargs.get("running_var")
    return not step.kwargs.get("training") or all(node is None or len(node.users) == 1 for node in statistics)


def _residual_of(step: Node, total: Any) -> Node | None:
    if step.target is group_norm or ops.op_of(total) != "add" or total.kwargs:
        return None
    residual = total.args[total.args[0] is step]
    if not (
        is_image(residual) and same_shape(residual, step) and memory_order(fake(total)) == memory_order(fake(step))
    ):
        return None
    return residual if fake(residual).dtype == fake(step).dtype == fake(total).dtype else None


def sums_and_activations(graph: LayerGraph) -> None:
    for step in graph.steps(*_KINDS):
        last, user, added = step, graph.only_user(step), {}
        if not _can_wait(step):
            continue
        if residual := _residual_of(step, user):
            added["residual"], last, user = residual, user, graph.only_user(user)
        if is_step(user, activate) and not user.kwargs.get("p") and fake(user).dtype == fake(step).dtype:
            if residual is None or user.kwargs["activation"] == "relu":
                added["activation"], last = user.kwargs["activation"], user
        if added:
            graph.note(" + ".join([_KINDS[step.target], *added]), step, last)
            step = graph.swap(last, step.target, **step.kwargs | added)  # type: ignore[arg-type]
        if step.target is group_norm and step.users and all(map(_makes_channels_last, step.users)):
            graph.update(step, any_layout=True)


def _makes_channels_last(node: Node) -> bool:
    """Whether it is a convolution whose filters settle the layout of its result."""
    if ops.op_of(node) != "conv2d" or len(node.args) < 2:
        return False
    weight: Any = node.args[1]
    return torch._prims_common.suggest_memory_format(fake(weight)) == torch.channels_last
