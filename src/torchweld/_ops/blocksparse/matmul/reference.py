"""The block-sparse products in plain torch, through the dense matrix."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.convolution import convolve
from torchweld._core.portable import move_axis
from torchweld._core.precision import upcast
from torchweld._ops.blocksparse.matmul.layout import BlockLayout


def to_dense(blocks: Tensor, layout: BlockLayout, fill: float = 0.0) -> Tensor:
    """`[..., blocks, size, size]` as `[..., rows, columns]`, with the heads of a layout that has them in between."""
    *leading, _, size, _ = blocks.shape
    *heads, height, width = layout.shape
    row, column = layout.coordinates(blocks.device)
    grid = blocks.new_full((*leading, layout.grid[0] * width, size, size), fill)
    grid = grid.index_copy(-3, row * width + column % width, blocks)
    grid = grid.view(*leading, *heads, height, width, size, size)
    return grid.transpose(-3, -2).reshape(*leading, *heads, height * size, width * size)


def to_blocks(matrix: Tensor, layout: BlockLayout) -> Tensor:
    """The stored blocks of what `to_dense` gives."""
    height, width = layout.shape[-2:]
    size = matrix.shape[-1] // width
    row, column = layout.coordinates(matrix.device)
    grid = matrix.unflatten(-1, (width, size)).unflatten(-3, (height, size)).transpose(-3, -2)
    return grid.flatten(-2 - len(layout.shape), -3).index_select(-3, row * width + column % width)


def dense_weight(weight: Tensor, layout: BlockLayout) -> Tensor:
    """`[blocks, *taps, size, size]` as `[out, in, *taps]`."""
    return move_axis(move_axis(to_dense(move_axis(weight, 0, -3), layout), -1, 0), -1, 0)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """In fp32 or wider, whatever autocast says."""
    with torch.autocast("cuda" if left.is_cuda else "cpu", enabled=False):
        return upcast(left) @ upcast(right)


def linear(input: Tensor, weight: Tensor, layout: BlockLayout, bias: Tensor | None) -> Tensor:
    out = matmul(input, to_dense(weight.to(input.dtype), layout).t())
    return (out if bias is None else out + bias).to(input.dtype)


def convolution(
    input: Tensor,
    weight: Tensor,
    layout: BlockLayout,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int] | None,
) -> Tensor:
    """With an `output_padding`, the transposed one."""
    wide, filters = upcast(input), dense_weight(upcast(weight.to(input.dtype)), layout)
    bias = None if bias is None else bias.to(wide.dtype)
    with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
        if output_padding is None:
            out = convolve(wide, filters, bias, stride, padding, dilation)
        else:
            run = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(stride) - 1]
            out = run(wide, filters.transpose(0, 1), bias, stride, padding, output_padding, 1, dilation)
    return out.to(input.dtype)
