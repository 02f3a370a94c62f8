"""The max pooling kernels. A program writes a tile of one image row, so backward gathers and needs no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv
from torchweld._core.tiling import tiling

_TILE_AREA = 1024


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's sample, image row, image columns and channels. `WIDTH` counts the channels."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tile, tiles = tl.program_id(0) // blocks, tl.cdiv(width, ROWS).to(tl.int32)
    line, lines = tile // tiles, height.to(tl.int32)
    column = (tile % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (line // lines).to(tl.int64), (line % lines).to(tl.int64), column, channel


@Kernel
def max_pool_forward_kernel(
    input: tl.tensor,
    out: tl.tensor,
    argmax: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    out_height: tl.int64,
    out_width: tl.int64,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each window's maximum, and its place in the window as one byte where torch stores an int64 index."""
    sample, row, column, channel = _locate(out_height, out_width, WIDTH, ROWS, BLOCK)
    top, left = row * WINDOW[2] - WINDOW[4], column * WINDOW[3] - WINDOW[5]
    corner = input + ((sample * height + top) * width + left) * WIDTH + channel
    best, best_place = tl.full((ROWS, BLOCK), -float("inf"), tl.float32), tl.zeros((ROWS, BLOCK), tl.int32)
    # Backwards, so that the first of equal values wins, as in torch, even if they are all -inf.
    for place in tl.static_range(WINDOW[0] * WINDOW[1] - 1, -1, -1):
        down, across = place // WINDOW[1], place % WINDOW[1]
        inside = (left + across >= 0) & (left + across < tl.where((top + down >= 0) & (top + down < height), width, 0))
        x = load(corner + (down * width + across) * WIDTH, inside & (channel < WIDTH))
        wins = inside & ((x >= best) | (x != x))
        best, best_place = tl.where(wins, x, best), tl.where(wins, place, best_place)
    offset = ((sample * out_height + row) * out_width + column) * WIDTH + channel
    tl.store(out + offset, best, mask=(column < out_width) & (channel < WIDTH))
    tl.store(argmax + offset, best_place, mask=(column < out_width) & (channel < WIDTH))


@Kernel
def max_pool_backward_kernel(
    grad_out: tl.tensor,
    argmax: tl.tensor,
    grad_input: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    out_height: tl.int64,
    out_width: tl.int64,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each input element gathers from the windows whose maximum it was, so it is written once and never zeroed."""
    sample, row, column, channel = _locate(height, width, WIDTH, ROWS, BLOCK)
    # The last window that holds each element, and the element's place in it.
    last_row, down = (row + WINDOW[4]) // WINDOW[2], ((row + WINDOW[4]) % WINDOW[2]).to(tl.int32)
    last_column, across = (column + WINDOW[5]) // WINDOW[3], ((column + WINDOW[5]) % WINDOW[3]).to(tl.int32)
    last = ((sample * out_height + last_row) * out_width + last_column) * WIDTH + channel
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for up in tl.static_range((WINDOW[0] + WINDOW[2] - 1) // WINDOW[2]):
        lower = down + up * WINDOW[2]
        if (lower < WINDOW[0]) & (last_row >= up) & (last_row - up < out_height):
            for back in tl.static_range((WINDOW[1] + WINDOW[3] - 1) // WINDOW[3]):
                further, offset = across + back * WINDOW[3], last - (up * out_width + back) * WIDTH
                mask = (further < WINDOW[1]) & (last_column >= back) & (last_column - back < out_width)
                mask &= channel < WIDTH
                won = tl.load(argmax + offset, mask=mask, other=0) == lower * WINDOW[1] + further
                total += tl.where(won, load(grad_out + offset, mask), 0.0)
    offset = ((sample * height + row) * width + column) * WIDTH + channel
    tl.store(grad_input + offset, total, mask=(column < width) & (channel < WIDTH))


def _launch(kernel: Kernel, read: Tensor, others: tuple[Tensor, Tensor], written: Tensor, *numbers: int) -> None:
    """`numbers` are the input's height and width, the output's, and the window."""
    batch, channels, height, width = written.shape
    tile = tiling(channels, 128, _TILE_AREA, 4)
    programs = batch * height * cdiv(width, tile["ROWS"]) * cdiv(channels, tile["BLOCK"])
    kernel(
        programs, read.contiguous(memory_format=torch.channels_last), *others, *numbers[:4], WINDOW=numbers[4:], **tile
    )


def max_pool_forward(outputs: tuple[Tensor, Tensor], input: Tensor, *window: int) -> None:
    _launch(max_pool_forward_kernel, input, outputs, outputs[0], *input.shape[2:], *outputs[0].shape[2:], *window)


def max_pool_backward(
    grad_input: Tensor, grad_out: Tensor, argmax: Tensor, height: int, width: int, *window: int
) -> None:
    others = argmax.contiguous(memory_format=torch.channels_last), grad_input
    _launch(max_pool_backward_kernel, grad_out, others, grad_input, height, width, *grad_out.shape[2:], *window)
