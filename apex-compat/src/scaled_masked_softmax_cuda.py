"""Megatron's softmax with a mask that hides where it is not zero."""

from torch import Tensor

from apex._masks import hiding
from scaled_softmax_cuda import backward
from torchweld.functional import masked_softmax

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(input: Tensor, mask: Tensor, scale_factor: float | Tensor) -> Tensor:
    return masked_softmax(input.detach(), hiding(mask), float(scale_factor))


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Callers fuse only where this divides their rows, and our kernel takes any count."""
    return 1
