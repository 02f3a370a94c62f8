"""Layouts for attention. Those in whole blocks look both ways: `is_causal` cuts them off at the diagonal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_count
from torchweld._ops.blocksparse.matmul.api import Sizes, per_axis
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, as_flags


def _indices(blocks: int, **counts: int) -> tuple[Tensor, Tensor]:
    for name, count in {"blocks": blocks, **counts}.items():
        check_count(name, count, 1)
    return torch.arange(blocks)[:, None], torch.arange(blocks)


def local_layout(blocks: int, window: int) -> Tensor:
    """A `[blocks, blocks]` layout in which each block sees those fewer than `window` away."""
    query, key = _indices(blocks, window=window)
    return (query - key).abs() < window


def strided_layout(blocks: int, stride: int) -> Tensor:
    """A `[blocks, blocks]` layout in which each block sees those within `stride`, and those a multiple of it away."""
    query, key = _indices(blocks, stride=stride)
    return local_layout(blocks, stride) | ((query - key) % stride == 0)


def fixed_layout(blocks: int, stride: int, summaries: int = 1) -> Tensor:
    """A `[blocks, blocks]` layout in which a block sees its group of `stride`, and every group's last `summaries`."""
    query, key = _indices(blocks, stride=stride, summaries=summaries)
    return (query // stride == key // stride) | (key % stride >= stride - summaries)


def global_layout(blocks: int, count: int, window: int = 1) -> Tensor:
    """`local_layout`, in which also the first `count` blocks see all and are seen by all."""
    query, key = _indices(blocks, count=count)
    return local_layout(blocks, window) | (query < count) | (key < count)


def block_masks(layout: Any, block_size: int, visible: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """The `block_masks` of `block_sparse_attention` for a layout.

    Args:
        layout: `[query blocks, key blocks]` or `[heads, query blocks, key blocks]`.
        block_size: 8, 16, 32, 64 or 128.
        visible: Called as `visible(head, query, key)` on tensors of indices that broadcast together; True where the
            query sees the key.
    """
    check_choice("block_size", block_size, BLOCK_SIZES)
    flags, inside = torch.from_numpy(as_flags(layout)), torch.arange(block_size)
    head, row, column = flags.view(-1, *flags.shape[-2:]).nonzero().t()[..., None, None]
    masks = visible(head, row * block_size + inside[:, None], column * block_size + inside)
    return masks.expand(len(head), block_size, block_size).contiguous()


def layout_of(
    visible: Callable[[Tensor, Tensor], Tensor], queries: int, keys: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """The layout and the `block_masks` of any pattern of attention.

    Args:
        visible: Called as `visible(query, key)` on tensors of indices that broadcast together; True where the query
            sees the key.
        queries: How many queries there are.
        keys: How many keys.
        block_size: 8, 16, 32, 64 or 128.
    """
    check_choice("block_size", block_size, BLOCK_SIZES)
    check_count("queries", queries, 1)
    check_count("keys", keys, 1)
    rows, masks, key = [], [], torch.arange(keys + -keys % block_size)
    for first in range(0, queries, block_size):  # One block row at a time, so that memory stays linear.
        query = first + torch.arange(block_size)[:, None]
        seen = visible(query.clamp(max=queries - 1), key.clamp(max=keys - 1)) & (query < queries) & (key < keys)
        by_block = seen.unflatten(1, (-1, block_size)).transpose(0, 1)
        rows.append(by_block.any((1, 2)))
        masks.append(by_block[rows[-1]])
    return torch.stack(rows), torch.cat(masks)


def conv_layout(
    height: int,
    width: int,
    kernel_size: Sizes,
    block_size: int,
    *,
    stride: int = 1,
    is_causal: bool = False,
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """The layout and `block_masks` in which each pixel of a convolution's output sees its window of the image.

    Args:
        height: The image's rows.
        width: Its columns.
        kernel_size: The window's side, or its height and width.
        block_size: 8, 16, 32, 64 or 128.
        stride: The convolution's stride along both axes.
        is_causal: A query sees no pixel that comes after its own place in the image, row by row.
        transposed: The image's pixels are the queries, and see the outputs in whose window they lie.
    """
    check_count("height", height, 1)
    check_count("stride", stride, 1, width)
    taps, columns = per_axis("kernel_size", kernel_size, 2, 1), width // stride
    above, left = (max(count - stride + 1, 0) // 2 for count in taps)

    def visible(query: Tensor, key: Tensor) -> Tensor:
        output, pixel = (key, query) if transposed else (query, key)
        down, across = pixel // width - output // columns * stride, pixel % width - output % columns * stride
        seen = (down >= -above) & (down < taps[0] - above) & (across >= -left) & (across < taps[1] - left)
        return seen & ((down * width + across) * (-1 if transposed else 1) <= 0) if is_causal else seen

    outputs, pixels = max(height // stride, 1) * columns, height * width
    return layout_of(visible, *((pixels, outputs) if transposed else (outputs, pixels)), block_size)
