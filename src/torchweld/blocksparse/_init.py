"""Starting values for block-sparse weights."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.precision import compute_dtype
from torchweld._ops.blocksparse.matmul.layout import BlockLayout, check_blocks, check_layout


def _checked(weight: Tensor, layout: Any) -> BlockLayout:
    check_layout(layout := BlockLayout(layout))
    check_blocks("weight", weight, layout, 0)
    return layout


@torch.no_grad()
def identity_(weight: Tensor, layout: Any, gain: float = 1.0) -> Tensor:
    """Fills a block-sparse weight with `gain` times the identity, in place, and returns it.

    The identity lies in the stored blocks of the diagonal, which repeats along the longer side. Of a convolution's
    taps, it sets the middle one. All else is zero.
    """
    layout = _checked(weight, layout)
    row, column = layout.coordinates(weight.device)
    middle = weight.zero_()
    for taps in weight.shape[1:-2]:
        middle = middle[:, taps // 2]
    middle.diagonal(0, 1, 2).copy_(((row - column) % min(layout.grid) == 0).to(weight.dtype)[:, None] * gain)
    return weight


@torch.no_grad()
def orthogonal_(weight: Tensor, layout: Any, gain: float = 1.0) -> Tensor:
    """Fills a block-sparse weight with random orthogonal rows, in place, and returns it.

    The outputs of each block row are orthogonal, with a norm of `gain`, over the inputs that it has.
    """
    size, counts = weight.shape[-1], _checked(weight, layout).mask.sum(1).tolist()
    for blocks in weight.split(counts):
        if len(blocks):
            rows = torch.empty(size, blocks.numel() // size, dtype=compute_dtype(weight.dtype), device=weight.device)
            blocks.copy_(torch.nn.init.orthogonal_(rows, gain).view(size, *blocks.shape[:-2], size).movedim(0, -2))
    return weight
