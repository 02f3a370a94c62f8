"""Block-sparse attention in plain torch, as dense attention under a mask."""

import torch
from torch import Tensor

from torchweld._core.random import drop
from torchweld._ops.attention.softmax.reference import probabilities
from torchweld._ops.blocksparse.matmul.reference import matmul


def visible_elements(layout: Tensor, masks: Tensor | None, block: int) -> Tensor:
    """`[heads, queries, keys]`, in whole blocks."""
    cells = layout[..., None, None].expand(*layout.shape, block, block)
    if masks is not None and masks.shape[0]:
        cells = cells & masks[(layout.flatten().long().cumsum(0) - 1).clamp(0, masks.shape[0] - 1)].view(cells.shape)
    return cells.transpose(2, 3).flatten(3).flatten(1, 2)


def masked_operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    masks: Tensor | None,
    key_lengths: Tensor | None,
    block: int,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The key and the value with zeros for their padding, and which keys each query sees."""
    queries, keys = query.shape[2], key.shape[2]
    visible = visible_elements(layout, masks, block)[None, :, :queries, :keys]
    if is_causal:
        visible = visible & (torch.arange(keys, device=key.device) <= torch.arange(queries, device=key.device)[:, None])
    if key_lengths is not None:
        real = (torch.arange(keys, device=key.device) < key_lengths[:, None])[:, None, :, None]
        visible, key, value = visible & real.transpose(2, 3), key.where(real, 0.0), value.where(real, 0.0)
    return key, value, visible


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
    key, value, visible = masked_operands(query, key, value, layout, masks, key_lengths, block, is_causal)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    weights = probabilities((matmul(query, key.mT) * scale).masked_fill(~visible, -torch.inf))
    if seed is not None and weights.numel():
        weights = drop(weights, seed, p, key.shape[2])
    return matmul(weights, value).to(query.dtype)
