"""Block-sparse attention on torch's SDPA, for tracers and for cards that do not run our kernels."""

from torch import Tensor

from torchweld._ops.attention.varlen.portable import attend_where
from torchweld._ops.blocksparse.attention.reference import masked_operands


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    masks: Tensor | None,
    key_lengths: Tensor | None,
    options: tuple[int, float, bool, float],
) -> Tensor:
    block, scale, is_causal, p = options
    key, value, visible = masked_operands(query, key, value, layout, masks, key_lengths, block, is_causal)
    return attend_where(query, key, value, visible, p, float(scale))
