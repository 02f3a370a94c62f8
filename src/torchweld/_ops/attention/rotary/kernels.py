"""The rotary kernel. It walks the output in memory order, and finds each row of the input and the tables by strides."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import decode_counts, load
from torchweld._core.launch import Kernel, cdiv, encode_counts, next_power_of_2

_AREA, _WARPS = 1024, 4


@triton.jit
def _load_pairs(
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple:
    if INTERLEAVED:
        column = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        a, b = tl.split(tl.reshape(load(rows + column, live & (column < 2 * PAIRS)), rows.shape[0], BLOCK, 2))
    else:
        column = first + tl.arange(0, BLOCK)[None, :]
        a, b = load(rows + column, live & (column < PAIRS)), load(rows + PAIRS + column, live & (column < PAIRS))
    return a, b


@Kernel.named(lambda TRANSPOSED: "rotary_backward_kernel" if TRANSPOSED else "rotary_forward_kernel")
def rotary_kernel(
    input: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    geometry: tl.tensor,
    rows: tl.int64,
    INTERLEAVED: tl.constexpr,
    WRITES_INTERLEAVED: tl.constexpr,
    BY_PAIR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates each pair of features by its angle, or back for the gradient. Strided inputs need no copy.

    `geometry` holds the size, input stride and table stride of each leading dimension, innermost first. The strides
    count in units of `ALIGNMENT` elements, which tells the compiler that it may use wide loads.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows
    outer, source, table = row.to(INDEX), row * 0, row * 0
    for axis in tl.static_range(len(geometry)):
        size, input_stride, table_stride = decode_counts(geometry[axis])
        index = outer
        if axis < len(geometry) - 1:
            index, outer = outer % size.to(INDEX), outer // size.to(INDEX)
        source += index.to(tl.int64) * input_stride
        table += index.to(tl.int64) * table_stride
    source, table, destination = input + source * ALIGNMENT, table * ALIGNMENT, out + row * WIDTH

    for first in tl.static_range(0, PAIRS, BLOCK):
        a, b = _load_pairs(source, live, first, PAIRS, BLOCK, INTERLEAVED)
        if BY_PAIR:
            pair = first + tl.arange(0, BLOCK)[None, :]
            cos_a, sin_a = (
                load(cos + table + pair, live & (pair < PAIRS)),
                load(sin + table + pair, live & (pair < PAIRS)),
            )
            cos_b, sin_b = cos_a, sin_a
        else:
            cos_a, cos_b = _load_pairs(cos + table, live, first, PAIRS, BLOCK, INTERLEAVED)
            sin_a, sin_b = _load_pairs(sin + table, live, first, PAIRS, BLOCK, INTERLEAVED)
        if TRANSPOSED:
            sin_a, sin_b = -sin_b, -sin_a
        a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        if WRITES_INTERLEAVED:
            column = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
            tl.store(destination + column, tl.reshape(tl.join(a, b), ROWS, 2 * BLOCK), mask=live & (column < 2 * PAIRS))
        else:
            column = first + tl.arange(0, BLOCK)[None, :]
            tl.store(destination + column, a, mask=live & (column < PAIRS))
            tl.store(destination + PAIRS + column, b, mask=live & (column < PAIRS))
    for first in range(2 * PAIRS, WIDTH, BLOCK):
        rest = first + tl.arange(0, BLOCK)[None, :]
        tl.store(destination + rest, tl.load(source + rest, mask=live & (rest < WIDTH)), mask=live & (rest < WIDTH))


def rotate(
    out: Tensor,
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    reads_interleaved: bool,
    writes_interleaved: bool,
    by_pair: bool,
    _dtype: torch.dtype,
    transposed: bool,
) -> None:
    if input.stride(-1) != 1:
        input = input.contiguous()
    if cos.stride() != sin.stride() or cos.stride(-1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    *leading, width = input.shape
    rows, pairs = math.prod(leading), cos.shape[-1] // (1 if by_pair else 2)
    input_strides, table_strides = input.stride(), cos.expand(*leading, -1).stride()
    axes = sorted(range(len(leading)), key=out.stride)
    geometry = [(leading[axis], input_strides[axis], table_strides[axis]) for axis in axes]
    alignment = 8 if all(size == 1 or (one | other) % 8 == 0 for size, one, other in geometry) and width % 8 == 0 else 1
    block = min(next_power_of_2(pairs), 256)
    rotary_kernel(
        cdiv(rows, _AREA // block), input, cos, sin, out,
        tuple(encode_counts(size, one // alignment, other // alignment) for size, one, other in geometry), rows,
        INTERLEAVED=reads_interleaved, WRITES_INTERLEAVED=writes_interleaved, BY_PAIR=by_pair, TRANSPOSED=transposed,
        WIDTH=width, PAIRS=pairs, ALIGNMENT=alignment, INDEX=tl.uint32 if rows < 2**31 else tl.int64,
        ROWS=_AREA // block, BLOCK=block, num_warps=_WARPS,
    )  # fmt: skip
