"""How kernels read and write 16-bit weights and moments. `reference.py` gives the same bits."""

import triton
import triton.language as tl

from torchweld._core.kernels import random_bits

_SMALLEST_NORMAL_HALF = tl.constexpr(2.0**-14)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def truncate(x: tl.tensor, carry: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Adds `carry` / 65536 of the last place to the magnitude, and cuts off the rest."""
    if dtype == tl.bfloat16:
        bits = tl.where(x == x, _bits(x) + carry, 0x7FC00000)
        short = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        # Lifting subnormals into the lowest binade gives them their true spacing.
        lift = tl.where(tl.abs(x) < _SMALLEST_NORMAL_HALF, tl.where(x < 0, -1.0, 1.0) * _SMALLEST_NORMAL_HALF, 0.0)
        cut = ((_bits(x + lift) + (carry >> 3)) & -8192).to(tl.float32, bitcast=True)
        short = tl.where(x == x, cut - lift, x).to(tl.float16)
    return short


@triton.jit
def nearest(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    # Spelled out for bf16, because Triton's interpreter would truncate.
    if dtype == tl.bfloat16:
        rounded = truncate(x, 0x7FFF + ((_bits(x) >> 16) & 1), dtype)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def stochastic(x: tl.tensor, dtype: tl.constexpr, seed: tl.tensor, start: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:
        rounded = x
    else:
        noise = random_bits(seed, start // 8 + tl.arange(0, x.shape[0] // 8), stream)
        rounded = truncate(x, tl.reshape(noise, x.shape), dtype)
    return rounded


@triton.jit
def stochastic_rows(x: tl.tensor, dtype: tl.constexpr, seed: tl.tensor, first_counters: tl.tensor) -> tl.tensor:
    """For a tile whose rows lie anywhere. Each row takes one counter for every eight columns."""
    noise = random_bits(seed, first_counters + tl.arange(0, x.shape[1] // 8)[None, :], 0)
    return truncate(x, tl.reshape(noise, x.shape), dtype)


@triton.jit
def join_weight(weight: tl.tensor, low_bits: tl.tensor, ON: tl.constexpr) -> tl.tensor:
    """The fp32 weight. Where the 16-bit weight was changed from outside, that change wins."""
    wide = weight.to(tl.float32)
    if ON.precision == "master":
        wide = tl.where(nearest(low_bits, weight.dtype).to(tl.float32) == wide, low_bits, wide)
    elif ON.precision == "remainder":
        joined = (_bits(wide) + low_bits.to(tl.int32)).to(tl.float32, bitcast=True)
        wide = tl.where(joined == joined, joined, wide)
    return wide


@triton.jit
def split_remainder(weight: tl.tensor) -> tuple:
    return truncate(weight, 0x8000, tl.bfloat16), _bits(weight).to(tl.int16)
