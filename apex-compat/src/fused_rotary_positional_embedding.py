"""Megatron's rotary embedding. A rotation's backward is the rotation by its transpose."""

import torch
from torch import Tensor

from apex.transformer.functional import fused_rope
from torchweld._interop import upcast
from torchweld.functional import rotary

forward = torch.no_grad()(fused_rope.fused_apply_rotary_pos_emb)
forward_cached = torch.no_grad()(fused_rope.fused_apply_rotary_pos_emb_cached)
forward_thd = torch.no_grad()(fused_rope.fused_apply_rotary_pos_emb_thd)


def _transposed(sin: Tensor) -> Tensor:
    """The halves of a table may differ, so negating it is not enough."""
    return sin.roll(sin.shape[-1] // 2, -1).neg_()


@torch.no_grad()
def backward_cached(output_grads: Tensor, cos: Tensor, sin: Tensor, transpose_output: bool) -> Tensor:
    return forward_cached(output_grads, cos, _transposed(sin), transpose_output)


@torch.no_grad()
def backward(output_grads: Tensor, freqs: Tensor, transpose_output: bool) -> Tensor:
    return backward_cached(output_grads, upcast(freqs).cos(), upcast(freqs).sin(), transpose_output)


@torch.no_grad()
def backward_thd(output_grads: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    angles = upcast(freqs).flatten(1)
    return rotary(output_grads, angles.cos(), _transposed(angles.sin()), cu_seqlens=cu_seqlens)


@torch.no_grad()
def forward_2d(input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    height, width = input.shape[1:3]
    return fused_rope.fused_apply_rotary_pos_emb_2d(input.flatten(1, 2), height, width, cos_h, sin_h, cos_w, sin_w)


@torch.no_grad()
def backward_2d(output_grads: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    return forward_2d(output_grads, cos_h, _transposed(sin_h), cos_w, _transposed(sin_w))
