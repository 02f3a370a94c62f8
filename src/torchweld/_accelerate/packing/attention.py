"""Finds a layer's attention, torch's or written out, and gives it to the kernel for packed rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import fake, same_sizes, static
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.steps.attention import attention, softmax
from torchweld._accelerate.steps.layout import restride
from torchweld._core.precision import cast
from torchweld._ops.attention.ranged.api import ranged_attention


class Masking(NamedTuple):
    mask: Node | None
    is_causal: bool


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    p: float,
    softcap: float,
    dtype: torch.dtype,
) -> Tensor:
    """On `[1, heads, tokens, size]`."""
    query, key, value = (cast(part, dtype).squeeze(0).transpose(0, 1) for part in (query, key, value))
    attended = ranged_attention(query, key, value, ranges, scale=scale, dropout_p=p, softcap=softcap)
    return attended.transpose(0, 1).unsqueeze(0)


def _unrepeated(node: Any) -> Node:
    """Keys or values from before the model repeats each head for the query's heads that share it."""
    expanded = ops.source_of(node) if ops.op_of(node) in ("reshape", "view") else None
    widened: Any = ops.source_of(expanded) if ops.op_of(expanded) == "expand" else None
    if ops.op_of(widened) == "getitem" and widened.args[1] == (*[slice(None)] * 2, None, *[slice(None)] * 2):
        heads = ops.source_of(widened)
        if same_sizes(fake(heads).shape[:2], fake(expanded).shape[:2]) and same_sizes(
            fake(heads).shape[2:], fake(node).shape[2:]
        ):
            node = heads
    return node.kwargs["input"] if is_step(node, restride) else node


def _scaled(graph: LayerGraph, node: Node) -> tuple[Node, float]:
    if ops.op_of(node) == "div" and len(node.args) == 2 and not node.kwargs and ops.is_number(node.args[1]):
        return ops.source_of(node), 1 / node.args[1]  # type: ignore[operator, return-value]
    return next((pair for pair in graph.operands(node, "mul", node) if ops.is_number(pair[1])), (node, 1.0))


def _written_out(graph: LayerGraph, node: Node) -> dict[str, Any] | None:
    """Reads `softmax(cap * tanh(query @ keyᵀ * scale / cap) + mask) @ value`, with or without the cap."""
    if len(node.args) != 2 or not is_step(probabilities := ops.source_of(node), softmax):
        return None
    scores, scale, softcap = probabilities.kwargs["input"], probabilities.kwargs.get("scale", 1.0), 0.0
    if ops.op_of(scores) == "tanh":
        scores, softcap = ops.source_of(scores), scale
    while (found := _scaled(graph, scores))[0] is not scores:
        scores, scale = found[0], scale * found[1]
    if ops.op_of(scores) != "matmul" or ops.permutation_of(scores.args[-1]) != (0, 1, 3, 2) or softcap < 0:
        return None
    key = ops.source_of(scores.args[1])
    parts = {"query": scores.args[0], "key": key, "value": node.args[1], "scale": scale, "softcap": softcap}
    return parts | {
        "mask": probabilities.kwargs.get("mask"),
        "is_causal": False,
        "p": probabilities.kwargs.get("p", 0.0),
    }


def replace_attention(graph: LayerGraph, ranges: Node) -> Masking:
    """Returns how the layer masks its attention."""
    found: dict[Node, Any] = {step: {"softcap": 0.0, **step.kwargs} for step in graph.steps(attention)}
    found |= {node: parts for node in graph.find("matmul") if (parts := _written_out(graph, node))}
    if not found:
        raise Unpackable("it has no attention of a kind that can be packed")
    maskings = {Masking(parts["mask"], parts["is_causal"]) for parts in found.values()}
    masking = maskings.pop()
    if maskings or not isinstance(masking.is_causal, bool) or (masking.mask is not None and masking.is_causal):
        raise Unpackable("its attention is masked in more than one way")
    for node, parts in found.items():
        if fake(node).dim() != 4 or not (size := static(fake(parts["query"]).shape[-1])):
            raise Unpackable("its attention is not on [batch, heads, tokens, size]")
        graph.swap(
            node, packed_attention, query=parts["query"], key=_unrepeated(parts["key"]),
            value=_unrepeated(parts["value"]), ranges=ranges, p=parts["p"], softcap=parts["softcap"],
            scale=size**-0.5 if parts["scale"] is None else parts["scale"], dtype=fake(node).dtype,
        )  # fmt: skip
    return masking
