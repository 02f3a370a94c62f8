"""Softmax and weight normalisation of a sparse matrix: checks and functions."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_flags, check_operand, check_placed
from torchweld._ops.blocksparse.matmul.layout import BlockLayout, check_blocks, check_layout
from torchweld._ops.blocksparse.rows import reference
from torchweld._ops.blocksparse.rows.autograd import BlockSoftmax, BlockWeightNorm, copy_closed_blocks


def block_sparse_softmax(
    blocks: Tensor,
    layout: BlockLayout,
    scale: float = 1.0,
    *,
    is_causal: bool = False,
    prefix: int = 0,
    block_masks: Tensor | None = None,
) -> Tensor:
    """The softmax of `blocks * scale` over each query's stored keys. A query that sees none gives zeros.

    Args:
        blocks: The scores, as `block_sparse_scores` gives them.
        layout: Their `BlockLayout`.
        scale: Multiplies the scores.
        is_causal: Query `i` sees no key after `i`.
        prefix: `is_causal` hides none of the keys before this one.
        block_masks: Boolean, `[blocks, block_size, block_size]`; True where a query sees a key.
    """
    check_layout(layout, heads=True)
    check_blocks("blocks", blocks, layout, -3)
    if block_masks is not None:
        block_masks = check_flags("block_masks", block_masks, blocks.device)
        check_placed("block_masks", block_masks, blocks.shape[-3:], blocks.device)
    run = BlockSoftmax.apply if use_kernels(blocks) else reference.softmax
    return run(blocks, block_masks, layout, scale * 1.0, is_causal, prefix)


def block_sparse_weight_norm(
    weight: Tensor, layout: BlockLayout, gain: Tensor | None = None, eps: float = 1e-12
) -> Tensor:
    """Scales each output feature's weights, over all its blocks and taps, to a norm of `gain`.

    Args:
        weight: `[blocks, *taps, size, size]`, as `block_sparse_linear` or `block_sparse_conv` takes it.
        layout: A `BlockLayout` of `[out blocks, in blocks]`.
        gain: `[out features]`; 1 by default.
        eps: A sum of squares under this counts as this.
    """
    check_layout(layout)
    check_operand("gain", gain, (layout.grid[0] * check_blocks("weight", weight, layout, 0),), weight)
    if not eps > 0:
        raise ValueError(f"eps must be positive, got {eps}")
    return (BlockWeightNorm.apply if use_kernels(weight) else reference.weight_norm)(weight, gain, layout, eps)


def copy_closed_(target: Tensor, source: Tensor, gate: Tensor) -> None:
    """Copies the blocks whose gate is zero. The kernel does not touch the others."""
    if use_kernels(gate) and target.is_contiguous() and source.is_contiguous():
        copy_closed_blocks(target, source, gate)
    else:
        torch.where(gate.view(-1, *[1] * (target.dim() - 1)) == 0, source, target, out=target)
