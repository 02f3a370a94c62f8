"""The lists of stored blocks that block-sparse attention walks: making them, and stepping through them."""

import triton
import triton.language as tl

from torchweld._core.kernels import load_scalars, select
from torchweld._core.launch import Kernel

# A list is its length, its blocks, and then this many blocks past the end, for a last short step and the read ahead.
PADDING = tl.constexpr(16)


@Kernel.named(lambda BACKWARD: f"block_sparse_attention_{'backward' if BACKWARD else 'forward'}_list_kernel")
def list_blocks_kernel(
    lists: tl.tensor,
    layout: tl.tensor,
    head_stride: tl.int64,
    own_stride: tl.int64,
    other_stride: tl.int64,
    own_blocks: tl.int64,
    other_blocks: tl.int64,
    causal_sign: tl.int64,
    BACKWARD: tl.constexpr,
) -> None:
    """Packs the stored blocks of one row of the layout into a list, so that attention visits nothing else.

    `causal_sign` is 1 to drop the blocks after a list's own, -1 for those before it, and 0 for none.
    """
    head, own = tl.program_id(0).to(tl.int64) // own_blocks, tl.program_id(0).to(tl.int64) % own_blocks
    lists += tl.program_id(0).to(tl.int64) * (other_blocks + 1 + PADDING)
    count = 0
    for first in range(0, other_blocks, 256):
        other = first + tl.arange(0, 256)
        wanted = (other < other_blocks) & ((other - own) * causal_sign <= 0)
        stored = tl.load(layout + head * head_stride + own * own_stride + other * other_stride, mask=wanted, other=0)
        stored = (stored != 0).to(tl.int32)
        tl.store(lists + count + tl.cumsum(stored, 0), other, mask=stored != 0)
        count += tl.sum(stored)
    tl.store(lists, count)
    tl.store(lists + 1 + count + tl.arange(0, PADDING), other_blocks)


@triton.jit
def open_list(
    lists: tl.tensor, index: tl.tensor, other_blocks: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """A list's blocks, the first step's, and how many steps it has."""
    listed = lists + index * (other_blocks + 1 + PADDING) + 1
    return listed, load_scalars(listed, (STEP + BLOCK - 1) // BLOCK), tl.cdiv(tl.load(listed - 1) * BLOCK, STEP)


@triton.jit
def step_tokens(
    blocks: tl.tuple, step: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """A step's tokens, counted in groups of `UNIT`."""
    lane, per_block = tl.arange(0, STEP // UNIT), BLOCK // UNIT
    start = step % ((BLOCK + STEP - 1) // STEP) * (STEP // UNIT)
    return select(blocks, lane // per_block, 0, 1) * per_block + start + lane % per_block


@triton.jit
def next_blocks(listed: tl.tensor, step: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    depth: tl.constexpr = (STEP + BLOCK - 1) // BLOCK
    return load_scalars(listed + (step + 1) // ((BLOCK + STEP - 1) // STEP) * depth, depth)
