"""Block-sparse attention: checks and function."""

from torch import Tensor

from torchweld._core.backend import use_dot_kernels, use_kernels
from torchweld._core.checks import check_choice, check_flags, check_integers, check_placed, check_probability, require
from torchweld._core.library import distinct
from torchweld._core.portable import is_recording
from torchweld._core.random import draw_seed
from torchweld._ops.attention.varlen.heads import checked_heads, positive_scale
from torchweld._ops.blocksparse.attention import portable, reference
from torchweld._ops.blocksparse.attention.autograd import BlockAttention


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    *,
    block_size: int,
    is_causal: bool = False,
    block_masks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` in which a block of queries sees only some blocks of keys.

    A query that sees no key gives zeros.

    Args:
        query: `[batch, heads, queries, size]`. The last block of queries, and of keys, may be short.
        key: `[batch, key heads, keys, size]`. The key heads divide the heads, and each serves adjacent ones.
        value: Of the key's shape.
        layout: Boolean, `[query blocks, key blocks]` or `[heads, query blocks, key blocks]`; True where they attend.
            One on the CPU is copied to the device on each call.
        block_size: 16, 32, 64 or 128.
        is_causal: Query `i` sees no key after `i`.
        block_masks: Boolean, `[blocks, block_size, block_size]`; True where a query sees a key. There is one for each
            True of `layout`, in row-major order.
        key_lengths: `[batch]`: how many of each sample's keys are real. The rest are never read.
        dropout_p: Dropout on the probabilities. As in torch's attention, it applies whenever it is above 0.
        scale: Multiplies the scores; `size ** -0.5` by default.

    Returns:
        `[batch, heads, queries, size]`.
    """
    query, key, value = checked_heads(query, key, value, True)
    check_choice("block_size", block_size, (16, 32, 64, 128))
    check_probability("dropout_p", dropout_p)
    (batch, heads, queries, _), keys, device = query.shape, key.shape[2], query.device
    layout = check_flags("layout", layout, device)
    grid = (queries + block_size - 1) // block_size, (keys + block_size - 1) // block_size
    if layout.shape != grid and layout.shape != (1, *grid) and layout.shape != (heads, *grid):
        raise ValueError(
            f"layout must have shape {grid} or {(heads, *grid)} for {queries} queries and {keys} keys "
            f"in blocks of {block_size}, got {tuple(layout.shape)}"
        )
    if block_masks is not None:
        block_masks = check_flags("block_masks", block_masks, device)
        check_placed("block_masks", block_masks, (*block_masks.shape[:1], block_size, block_size), device)
        require(layout.sum() == block_masks.shape[0], "block_masks must have one mask for each True of the layout")
    if key_lengths is not None:
        check_integers("key_lengths", key_lengths, (batch,), device)
        require((key_lengths >= 0) & (key_lengths <= keys), "key_lengths must be between 0 and the number of keys")
    query, scale = positive_scale(query, scale)
    layout, options = layout if layout.dim() == 3 else layout[None], (block_size, scale, is_causal, dropout_p)
    if is_recording() or (use_kernels(query) and not use_dot_kernels(query, "attention")):
        return portable.block_sparse_attention(query, key, value, layout, block_masks, key_lengths, options)
    seed = draw_seed(device) if dropout_p > 0 else None
    run = BlockAttention.apply if use_kernels(query) else reference.block_sparse_attention
    query, key, value = distinct(query, key, value)
    return run(query, key, value, layout, block_masks, key_lengths, seed, options)
