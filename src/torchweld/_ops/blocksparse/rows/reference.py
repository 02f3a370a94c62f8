"""Softmax and weight normalisation of a sparse matrix, in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.attention.softmax.reference import probabilities
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.matmul.reference import to_blocks, to_dense


def softmax(
    input: Tensor, masks: Tensor | None, layout: BlockLayout, scale: float, is_causal: bool, prefix: int
) -> Tensor:
    scores = upcast(input) * scale
    scores = to_dense(scores if masks is None else scores.where(masks, -torch.inf), layout, -torch.inf)
    if is_causal:
        query, key = (torch.arange(size, device=input.device) for size in scores.shape[-2:])
        scores = scores.masked_fill((key > query[:, None]) & (key >= prefix), -torch.inf)
    return to_blocks(probabilities(scores), layout).to(input.dtype)


def weight_norm(weight: Tensor, gain: Tensor | None, layout: BlockLayout, eps: float) -> Tensor:
    wide, size, row = upcast(weight), weight.shape[-1], layout.coordinates(weight.device)[0]
    by_block = wide.square().transpose(-2, 1).flatten(2).sum(2)
    sums = wide.new_zeros(layout.grid[0], size).scatter_add(0, row[:, None].expand_as(by_block), by_block)
    factor = sums.clamp(min=eps).rsqrt()
    if gain is not None:
        factor = factor * gain.reshape(-1, size)
    return (wide * factor[row].view(-1, *[1] * (weight.dim() - 3), size, 1)).to(weight.dtype)
