"""Block-sparse attention in plain torch, as dense attention under a mask."""

import torch
from torch import Tensor

from torchweld._core.random import drop
from torchweld._ops.attention.softmax.reference import probabilities
from torchweld._ops.blocksparse.matmul.reference import matmul


def visible_elements(layout: Tensor, masks: Tensor | None, block: int) -> Tensor:
    """`[heads, queries, keys]`, in whole blocks."""
    cells = layout[..., None, None].expand(*layout.shape, block, block)
    if masks is not None and len(masks):
        cells = cells & masks[(layout.flatten().cumsum(0) - 1).clamp(0, len(masks) - 1)].view(cells.shape)
    return cells.transpose(2, 3).flatten(3).flatten(1, 2)


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    masks: Tensor | None,
    key_lengths: Tensor | None,
    seed: Tensor | None,
    options: tuple[int, float, bool, float],
) -> Tensor:
    block, scale, is_causal, p = options
    queries, keys = query.shape[2], key.shape[2]
    visible = visible_elements(layout, masks, block)[:, :queries, :keys]
    if is_causal:
        visible = visible.tril()
    if key_lengths is not None:
        real = (torch.arange(keys, device=key.device) < key_lengths[:, None])[:, None, :, None]
        visible, key, value = visible & real.mT, key.where(real, 0.0), value.where(real, 0.0)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    weights = probabilities((matmul(query, key.mT) * scale).masked_fill(~visible, -torch.inf))
    if seed is not None and weights.numel():
        weights = drop(weights, seed, p, keys)
    return matmul(weights, value).to(query.dtype)
