"""A differentiable all-to-all of pieces that differ in size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import Group
from torchweld._core.library import Function, refuse_double_backward


def _swap(flat: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    out = flat.new_empty(sum(received))
    dist.all_to_all_single(out, flat.contiguous(), received, sent, group)
    return out


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: Group, factor: float) -> Tensor:
        ctx.back, ctx.factor = (received, sent, group), factor
        return _swap(flat, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("all-to-all")
        grad = _swap(grad, *ctx.back)
        return grad if ctx.factor == 1 else grad.mul_(ctx.factor), None, None, None, None


def all_to_all(
    flat: Tensor, sent: list[int], shapes: Sequence[Sequence[int]], group: Group, factor: float = 1.0
) -> Tensor:
    """Sends `sent[r]` values to rank `r`, and returns pieces of `shapes` end to end. `factor` scales the gradient."""
    return _AllToAll.apply(flat, sent, list(map(math.prod, shapes)), group, factor)


def scatter(pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group, factor: float = 1.0) -> Tensor:
    """`all_to_all` of one piece for each rank."""
    flat = torch.cat([piece.reshape(-1) for piece in pieces])
    return all_to_all(flat, [piece.numel() for piece in pieces], shapes, group, factor)
