"""Torch's SDPA and its multi-head attention."""

import operator
from typing import Any

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, static
from torchweld._accelerate.steps import attention as steps
from torchweld._accelerate.steps.linear import linear

_SWAP = (1, 0, 2)


def scaled_dot_product(graph: LayerGraph) -> None:
    for node in graph.find("sdpa"):
        call = ops.bind(
            node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
        )
        if call is not None and ops.is_float(node) and ops.is_number(call.dropout_p):
            graph.note("attention", node)
            _take_query_scale(graph, node, call)
            call.query, call.key, call.value = (
                _uncopied(graph, part, node) for part in (call.query, call.key, call.value)
            )
            graph.swap(
                node, steps.attention, query=call.query, key=call.key, value=call.value, mask=call.attn_mask,
                p=call.dropout_p, is_causal=call.is_causal, scale=call.scale, enable_gqa=call.enable_gqa,
                dtype=fake(node).dtype,
            ).meta["loose"] = True  # fmt: skip


def _uncopied(graph: LayerGraph, part: Node, node: Node) -> Node:
    """Attention's kernels take heads in any order in memory."""
    is_copy = (
        ops.op_of(part) == "contiguous" and len(part.args) == 1 and not part.kwargs and graph.are_together(part, node)
    )
    return ops.source_of(part) if is_copy and static(fake(ops.source_of(part)).stride(-1)) == 1 else part


def _take_query_scale(graph: LayerGraph, node: Node, call: Any) -> None:
    """Some models scale the query themselves, in a pass that attention's own scale makes needless."""
    user, query, views = node, call.query, []
    while graph.feeds_only(query, user) and ops.op_of(query) in ops.RESHAPES | ops.PERMUTES | {"contiguous"}:
        user, query = query, ops.source_of(query)
        views += [user] * (user.target == "view")
    size = static(fake(call.query).shape[-1])
    if not graph.feeds_only(query, user) or size is None or not (call.scale is None or ops.is_number(call.scale)):
        return
    for values, factor in graph.operands(query, "mul", node):
        if ops.is_number(factor) and factor > 0 and ops.is_float(values) and static(fake(values).stride(-1)) == 1:
            for view in views:  # The unscaled query may be a slice.
                view.target = "reshape"
            call.query = values if user is node else call.query
            call.scale = factor * (size**-0.5 if call.scale is None else call.scale)
            graph.replace(query, values)


def _as_given(graph: LayerGraph, mask: Any, user: Node) -> Any:
    """Torch's layers turn a boolean mask into one of 0 and minus infinity, and our kernels want it back."""
    if ops.op_of(mask) != "masked_fill" or mask.meta["region"] != user.meta["region"] or len(mask.args) != 3:
        return mask
    zeros, hidden, value = mask.args
    if ops.op_of(zeros) != "zeros_like" or zeros.args[0] is not hidden or value != -torch.inf or len(zeros.users) > 1:
        return mask
    return mask if hidden.meta.get("overwritten") else hidden


def multi_head_attention(graph: LayerGraph) -> None:
    for node in graph.find("multi_head_attention_forward"):
        call = ops.bind(
            node, "query", "key", "value", "width", "heads", "weight", "bias", "bias_k", "bias_v", "add_zero_attn",
            "dropout_p", "out_weight", "out_bias", training=True, key_padding_mask=None, need_weights=True,
            attn_mask=None, use_separate_proj_weight=False, q_proj_weight=None, k_proj_weight=None, v_proj_weight=None,
            static_k=None, static_v=None, average_attn_weights=True, is_causal=False,
        )  # fmt: skip
        if call is None or call.add_zero_attn or any((call.bias_k, call.bias_v, call.static_k, call.static_v)):
            continue
        inputs = call.query, call.key, call.value
        picked = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if not all(ops.is_float(input) and fake(input).dim() == 3 for input in inputs):
            continue
        if len(picked) != len(node.users) or 0 not in picked or not isinstance(call.is_causal, bool):
            continue
        _split_off_output_layer(graph, node, call, picked)


def _split_off_output_layer(graph: LayerGraph, node: Node, call: Any, picked: dict[Any, Node]) -> None:
    """As a step of its own, the output layer can give its bias to the residual sum that follows."""
    inputs = [call.query, call.key, call.value]
    batch_first = all(ops.permutation_of(input) == _SWAP and graph.are_together(input, node) for input in inputs)
    if batch_first:
        inputs = [input.all_input_nodes[0] for input in inputs]
    order = _SWAP if batch_first else (0, 1, 2)
    separate = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
    masks = call.attn_mask, call.key_padding_mask
    # Torch takes `is_causal` for a hint, and obeys it only here.
    is_causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    step = graph.step(
        node, steps.multi_head_context, query=inputs[0], key=inputs[1], value=inputs[2],
        weights=(None if call.use_separate_proj_weight else call.weight, *separate), bias=call.bias, heads=call.heads,
        p=call.dropout_p if call.training else 0.0, batch_first=batch_first,
        mask=None if is_causal else _as_given(graph, masks[0], node), padding=_as_given(graph, masks[1], node),
        is_causal=is_causal, need_weights=1 in picked and call.need_weights, average_weights=call.average_attn_weights,
    )  # fmt: skip
    graph.note("multi-head attention", node)
    value = fake(picked[0]).permute(order)
    context = graph.result(step, 0, value)
    out = graph.step(node, linear, value, input=context, weight=call.out_weight, bias=call.out_bias, dtype=value.dtype)
    out.meta["loose"] = batch_first
    if 1 in picked:
        graph.replace(picked[1], graph.result(step, 1, fake(picked[1])))
    for user in list(picked[0].users):
        if batch_first and ops.permutation_of(user) == _SWAP and graph.are_together(user, node):
            graph.replace(user, out)
    if not picked[0]._erased:
        graph.replace_permuted(picked[0], out, order)
    graph.erase(node)
    for mask in masks:
        if ops.op_of(mask) == "masked_fill" and not mask._erased and not mask.users and len(mask.args[0].users) == 1:
            zeros = mask.args[0]
            graph.erase(mask)
            if ops.op_of(zeros) == "zeros_like":
                graph.erase(zeros)
