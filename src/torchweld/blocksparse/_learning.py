"""Which blocks to drop, and which to add. Only `grow` syncs with the host."""

import math
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_count, check_float, check_operand, check_probability
from torchweld._core.precision import compute_dtype
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, as_flags
from torchweld._ops.blocksparse.matmul.reference import matmul

_ORDERS = {"max": math.inf, "l2": 2}


def _norms(values: Tensor, norm: str) -> Tensor:
    check_choice("norm", norm, _ORDERS)
    return torch.linalg.vector_norm(values.detach(), _ORDERS[norm], -1, dtype=compute_dtype(values.dtype))


def block_norms(weight: Tensor, norm: str = "max") -> Tensor:
    """The norm of each block of a `[blocks, ..., size, size]` weight: its largest magnitude ("max"), or "l2"."""
    check_float("weight", weight)
    if weight.dim() < 3:
        raise ValueError(f"weight must be [blocks, ..., size, size], got shape {tuple(weight.shape)}")
    return _norms(weight.flatten(1), norm)


@torch.no_grad()
def group_lasso_(weight: Tensor, rate: float, gate: Tensor | None = None, eps: float = 1e-12) -> Tensor:
    """Takes `rate` off each block's L2 norm, down to zero, in place. Returns `weight`.

    Args:
        weight: `[blocks, ..., size, size]`.
        rate: The learning rate times the penalty.
        gate: `[blocks]`. Blocks whose gate is zero are left alone.
        eps: Added to each block's sum of squares.
    """
    norms = block_norms(weight, "l2")
    check_operand("gate", gate, norms.shape, weight)
    if not (rate >= 0 and eps > 0):
        raise ValueError(f"rate must not be negative and eps must be positive, got {rate} and {eps}")
    factors = (1 - rate * (norms.square() + eps).rsqrt()).clamp(min=0)
    factors = factors if gate is None else factors.masked_fill(gate == 0, 1.0)
    return weight.mul_(factors.view(-1, *[1] * (weight.dim() - 1)))


@torch.no_grad()
def prune_(
    weight: Tensor, gate: Tensor, *, sparsity: float | None = None, threshold: float | None = None, norm: str = "max"
) -> Tensor:
    """Sets every gate to 1 or 0 by its block's norm, so a closed block may open again. Returns `gate`.

    Args:
        weight: `[blocks, ..., size, size]`. It is only read.
        gate: `[blocks]`.
        sparsity: Close this share of the blocks.
        threshold: In place of `sparsity`, close those with a norm under this.
        norm: "max" or "l2", as `block_norms` takes it.
    """
    norms = block_norms(weight, norm)
    check_float("gate", gate)
    check_operand("gate", gate, norms.shape, weight)
    if sparsity is None and threshold is not None:
        return gate.copy_(norms >= threshold)
    if sparsity is None or threshold is not None:
        raise ValueError("exactly one of sparsity and threshold must be given")
    check_probability("sparsity", sparsity)
    kept = norms.argsort(descending=True, stable=True)[: math.floor(len(norms) * (1 - sparsity) + 0.5)]
    return gate.zero_().index_fill_(0, kept, 1.0)


def growth_scores(
    input: Tensor, grad_output: Tensor, block_size: int, norm: str = "max", *, feature_dim: int = -1
) -> Tensor:
    """`[out blocks, in blocks]`: a bound on the norm of each block's gradient, stored or not.

    It is the sum over samples of the norms of a layer's input and output gradient in that block, multiplied. That costs
    `block_size ** 2` times less than the dense gradient. Add the scores of several steps.

    Args:
        input: The layer's input.
        grad_output: The gradient of its output.
        block_size: 8, 16, 32, 64 or 128.
        norm: "max" or "l2".
        feature_dim: -1, or 0 for an input and output of `[features, ...]`.
    """
    check_choice("block_size", block_size, BLOCK_SIZES)
    check_choice("feature_dim", feature_dim, (-1, 0))
    sides = []
    for name, tensor in (("grad_output", grad_output), ("input", input)):
        check_float(name, tensor)
        if tensor.dim() == 0 or tensor.shape[feature_dim] % block_size:
            raise ValueError(f"{name} must have whole blocks of {block_size} features, got {tuple(tensor.shape)}")
        sides.append(_norms(tensor.movedim(feature_dim, -1).unflatten(-1, (-1, block_size)), norm))
    if sides[0].shape[:-1] != sides[1].shape[:-1]:
        raise ValueError(f"input and grad_output must have the same samples, got {input.shape} and {grad_output.shape}")
    outputs, inputs = (side.reshape(-1, side.shape[-1]) for side in sides)
    return matmul(outputs.t(), inputs)


def grow(layout: Any, scores: Tensor, count: int) -> Tensor:
    """A copy of the layout, with the `count` absent blocks added that are highest in `scores`."""
    flags = torch.from_numpy(as_flags(layout, (2,)))
    if scores.shape != flags.shape:
        raise ValueError(f"scores must have the layout's shape {tuple(flags.shape)}, got {tuple(scores.shape)}")
    absent = (~flags).flatten().nonzero()[:, 0]
    check_count("count", count, 0, len(absent))
    flags.view(-1)[absent[scores.cpu().flatten()[absent].argsort(descending=True, stable=True)[:count]]] = True
    return flags
