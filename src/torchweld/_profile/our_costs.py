"""The costs of torchweld's ops. Their ranges hold their outputs too, so most need no rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchweld._profile.costs import Cost, attention_flops, bytes_of, looked_up
from torchweld._profile.events import Call

# How much they touch depends on values that are on the device.
_UNKNOWN = ("scale_in_place", "copy_closed_blocks", "embedding_update", "embedding_mixed_forward")


@functools.cache
def _argument_names(name: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.torchweld, name).default._schema.arguments]


def _attention(size: int, /, query: Any, key: Any, value: Any, is_causal: bool, **others: Any) -> Cost:
    if len(query.shape) != 4:  # Packed sequences, whose lengths are on the device.
        return Cost(size)
    return Cost(size, attention_flops(query, key, value, is_causal, "grad_out" in others), query.dtype)


def _interaction(size: int, /, features: Any, **others: Any) -> Cost:
    return Cost(size, (2 if "grad_out" in others else 1) * features.numel * features.shape[1], features.dtype)


def _block_product(size: int, /, input: Any, weight: Any, features_first: bool, outputs: Any, **_: Any) -> Cost:
    # Each stored weight meets each of the output's rows once.
    out = outputs[0]
    rows = out.numel // max(out.shape[0] * out.shape[1 if features_first else -1], 1)
    return Cost(size, 2 * rows * out.shape[0] * weight.numel // max(weight.shape[0], 1), input.dtype)


def _block_sample(size: int, /, left: Any, features_first: bool, outputs: Any, **_: Any) -> Cost:
    rows = left.numel // max(left.shape[0] * left.shape[1 if features_first else -1], 1)
    return Cost(size, 2 * rows * outputs[0].numel, left.dtype)


def _grouped(rows: str, weights: str) -> Callable[..., Cost]:
    """A product in which each of these rows meets one of these matrices."""

    def cost(size: int, /, **arguments: Any) -> Cost:
        stack = arguments[weights]
        return Cost(size, 2 * arguments[rows].shape[0] * stack.shape[1] * stack.shape[2], stack.dtype)

    return cost


def _grouped_sum(size: int, /, left: Any, right: Any, **_: Any) -> Cost:
    return Cost(size, 2 * left.numel * right.shape[1], left.dtype)


def _lookup(size: int, /, weight: Any, ids: Any, **_: Any) -> Cost:
    return Cost(size - weight.nbytes + min(looked_up(weight, ids), weight.nbytes))


def _entries(size: int, /, weight: Any, rows: Any, **_: Any) -> Cost:
    return Cost(size) if weight is None else _lookup(size, weight, rows)


_RULES: dict[str, Callable[..., Cost]] = {
    "attention_forward": _attention,
    "attention_backward": _attention,
    "interaction_forward": _interaction,
    "interaction_backward": _interaction,
    "block_product": _block_product,
    "block_sample": _block_sample,
    "grouped_product": _grouped("input", "weight"),
    "grouped_weight_gradient": _grouped_sum,
    "routed_gate_forward": _grouped("tokens", "weight"),
    "routed_gate_backward": _grouped("tokens", "down_weight"),
    "embedding_forward": _lookup,
    "embedding_entries": _entries,
}


def our_cost(call: Call) -> Cost:
    """Without the FLOPs of products that the op leaves to torch, which are calls of their own inside it."""
    name, size = call.name.removeprefix("torchweld::"), bytes_of(*call.arguments)
    if name not in _RULES:
        return Cost(None if name in _UNKNOWN else size)
    names = _argument_names(name)
    arguments = dict(zip(names, call.arguments, strict=False))
    return _RULES[name](size, **arguments, outputs=call.arguments[len(names) :])
