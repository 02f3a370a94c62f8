"""Turns the masks of torch's transformer layers into the one mask that attention takes."""

import torch
from torch import Tensor


def additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return query.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
    return mask.to(query.dtype)


def check_masks(
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    device: torch.device,
) -> None:
    for name, mask in (("the attention mask", attn_mask), ("the key padding mask", key_padding_mask)):
        if mask is not None and mask.device != device:
            raise ValueError(f"{name} must be on {device} like the input, got {mask.device}")
        if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"{name} must be boolean (True hides a key) or floating-point (added), got {mask.dtype}")
    if key_padding_mask is not None and key_padding_mask.shape != (batch, keys):
        raise ValueError(f"the key padding mask must have shape {(batch, keys)}, got {tuple(key_padding_mask.shape)}")
    shapes = (queries, keys), (batch * heads, queries, keys)
    if attn_mask is not None and attn_mask.shape != shapes[attn_mask.dim() == 3]:
        raise ValueError(f"the attention mask must have shape {shapes[0]} or {shapes[1]}, got {tuple(attn_mask.shape)}")


def merge_masks(
    attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool, query: Tensor, keys: int
) -> Tensor | None:
    """The mask for a `[batch, heads, queries, size]` query, boolean if both are; None if `is_causal` says it all."""
    batch, heads, queries, _ = query.shape
    if is_causal:
        if key_padding_mask is None:
            return None
        attn_mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).triu_(1)
    masks = []
    if attn_mask is not None:
        masks.append(attn_mask.unflatten(0, (batch, heads)) if attn_mask.dim() == 3 else attn_mask[None, None])
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    if any(mask.dtype != torch.bool for mask in masks):
        masks = [additive(mask, query) for mask in masks]
    return masks[0] + masks[1] if len(masks) == 2 else masks[0] if masks else None
