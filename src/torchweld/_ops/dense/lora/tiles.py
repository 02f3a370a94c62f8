"""What the adapters' kernels share. Each product has one thin side, so it takes as long as a pass over the wide one.

The kernels read A and B as they are stored and round them in registers, so nothing is cast or stacked beforehand. Every
sum is finished by one program, with no atomics. `hidden` is `[adapters, rows, RANKS]`, with zeros past the rank.
"""

import triton
import triton.language as tl

from torchweld._core.kernels import add_tile


@triton.jit
def pick(values: tl.tuple, which: tl.tensor) -> tl.tensor:
    chosen = values[0]
    for index in tl.static_range(1, len(values)):
        chosen = tl.where(which == index, values[index], chosen)
    return chosen


@triton.jit
def tile_of(widths: tl.tuple, tile: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    """Counting tiles of columns through all the layers: which layer this one is in, and its first column."""
    which, before, passed = tile * 0, tile * 0, 0
    for index in tl.static_range(len(widths) - 1):
        passed += (widths[index] + COLUMNS - 1) // COLUMNS
        which, before = tl.where(tile >= passed, index + 1, which), tl.where(tile >= passed, passed, before)
    return which, (tile - before) * COLUMNS


@triton.jit
def thin_dot(
    wide: tl.tensor, thin: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """`acc + wide @ thin` as a product in `DTYPE`, where `wide` is a tile of activations.

    Each tile starts from zero: tensor cores round down as they sum, and one chain of fp32 additions drifts too.
    """
    if DTYPE.is_fp32() and wide.dtype.is_bf16():
        # Three bf16 numbers hold an fp32 one.
        high = thin.to(tl.bfloat16)
        rest = thin.to(tl.float32) - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        product = tl.dot(wide, high, tl.dot(wide, middle, tl.dot(wide, low)))
    else:
        product = tl.dot(wide.to(DTYPE), thin.to(DTYPE), input_precision=PRECISION)
    return add_tile(acc, product)


@triton.jit
def a_tile(a: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    rank = tl.arange(0, RANKS)[:, None]
    return tl.load(a + rank * WIDTH + column[None, :], mask=(rank < RANK) & (column[None, :] < WIDTH), other=0.0)


@triton.jit
def b_tile(b: tl.tensor, column: tl.tensor, width: tl.tensor, RANK: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    rank = tl.arange(0, RANKS)[None, :]
    return tl.load(b + column[:, None] * RANK + rank, mask=(rank < RANK) & (column[:, None] < width), other=0.0)


@triton.jit
def hidden_at(hidden: tl.tensor, which: tl.tensor, row: tl.tensor, rows: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return hidden + (which * rows + row) * RANKS + tl.arange(0, RANKS)[None, :]


@triton.jit
def store_a_gradient(
    grad_a: tl.tensor, sums: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr
) -> None:
    rank = tl.arange(0, sums.shape[1])[None, :]
    tl.store(grad_a + rank * WIDTH + column[:, None], sums, mask=(rank < RANK) & (column[:, None] < WIDTH))
