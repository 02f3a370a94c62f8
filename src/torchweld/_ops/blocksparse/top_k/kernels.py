"""The kernel that keeps a row's largest values. It holds the row in registers, and finds the cut with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, load
from torchweld._core.launch import Kernel, cdiv, next_power_of_2

# How many low bits of an fp32 are always zero after each dtype.
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit
def _largest(x: tl.tensor, real: tl.tensor, k: tl.tensor, UNUSED: tl.constexpr) -> tl.tensor:
    """Each row's `k` largest, from a cut found one bit at a time. Of equals the first win, and NaN is largest."""
    lowest: tl.constexpr = -(1 << (31 - UNUSED))
    magnitude = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> UNUSED
    rank = tl.where(real, tl.where(x < 0, -magnitude, magnitude), lowest)
    cut = tl.where(_count(rank >= 0) >= k, 0, lowest)
    for index in range(31 - UNUSED):
        higher = cut + ((1 << (30 - UNUSED)) >> index)
        cut = tl.where(_count(rank >= higher) >= k, higher, cut)
    return (rank > cut) | ((rank == cut) & (tl.cumsum((rank == cut).to(tl.int32), 1) <= k - _count(rank > cut)))


@Kernel
def top_k_forward_kernel(
    out: tl.tensor,
    input: tl.tensor,
    factor: tl.float32,
    k: tl.int64,
    rows: tl.int64,
    MODE: tl.constexpr,
    UNUSED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps each row's largest values. A search over the bits of the cut replaces a sort, and the row is read once."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = load(input + row * WIDTH + column, mask)
    if MODE == "deviation":
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
        x -= factor * tl.sqrt_rn(tl.sum(x * x, 1, keep_dims=True) / WIDTH)
    else:
        kept = _largest(x, column < WIDTH, k.to(tl.int32), UNUSED)
        if MODE == "softmax":
            x = tl.where(kept, x * factor, -float("inf"))
            x = tl.exp2((x - tl.maximum(tl.max(x, 1, keep_dims=True), -3.4e38)) * LOG2_E)
            total = tl.sum(x, 1, keep_dims=True)
            x *= tl.where(total == 0, 0.0, 1.0 / total)
        else:
            if MODE == "rebased":
                x -= tl.maximum(tl.min(tl.where(kept & (x == x), x, float("inf")), 1, keep_dims=True), 0.0)
            x = tl.where(kept, x, 0.0)
    tl.store(out + row * WIDTH + column, tl.where(x < 0, 0.0, x), mask=mask)


def keep_largest(out: Tensor, input: Tensor, mode: str, k: int, factor: float) -> None:
    rows, width = input.shape[:-1].numel(), input.shape[-1]
    block = max(next_power_of_2(width), 16)
    # Up to 1,024 values, a row is within one warp, whose counts need no barrier.
    together, warps = max(512 // block, 1), min(max(block // 1024, 1), 16)
    top_k_forward_kernel(
        cdiv(rows, together), out, input.contiguous(), factor, k, rows, MODE=mode, UNUSED=_UNUSED_BITS[input.dtype],
        WIDTH=width, ROWS=together, BLOCK=block, num_warps=warps,
    )  # fmt: skip
