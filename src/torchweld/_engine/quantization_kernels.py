"""How kernels read and write 8-bit moments. `quantization.py` describes the format."""

import triton
import triton.language as tl

from torchweld._core.random import PHILOX_ROUNDS
from torchweld._engine import quantization
from torchweld._engine.rounding_kernels import truncate

_GROUP = tl.constexpr(quantization.GROUP)
# A thread's adjacent values. Each thread loads and stores its group's scale itself, so that none waits for another.
_RUN = tl.constexpr(8)
_LEAST_ROOT = tl.constexpr(quantization.LEAST_UNSIGNED_CODE / 255)
_LEAST_SCALE = tl.constexpr(quantization.LEAST_SCALE)
_NOISE_BITS = tl.constexpr(quantization.NOISE_BITS)
_NOISE_STREAM = tl.constexpr(quantization.NOISE_STREAM)
_GOLDEN_RATIO = tl.constexpr(quantization.GOLDEN_RATIO)
_ROUNDS = tl.constexpr(PHILOX_ROUNDS)
# Added to a level, this leaves it in fixed point in the float's low bits, which spares a slow conversion.
_FIXED_POINT = tl.constexpr(1.5 * 2.0 ** (23 - quantization.NOISE_BITS))


@triton.jit
def _by_run(x: tl.tensor) -> tl.tensor:
    return tl.reshape(x, (x.shape[0] // _RUN, _RUN))


@triton.jit
def _runs_in(mask: tl.tensor) -> tl.tensor:
    return tl.max(_by_run(mask.to(tl.int32)), 1) != 0


@triton.jit
def _largest_in_group(runs: tl.tensor) -> tl.tensor:
    """For each run. Compared as integers, a NaN beats every number, and so reaches the scale."""
    own = tl.max(runs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    own = tl.reshape(own, (runs.shape[0] * _RUN // _GROUP, _GROUP // _RUN))
    shared = tl.broadcast_to(tl.max(own, 1, keep_dims=True), own.shape)
    return tl.reshape(shared, (runs.shape[0],)).to(tl.float32, bitcast=True)


@triton.jit
def _noise(position: tl.tensor, offset: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return ((position.to(tl.uint32) * _GOLDEN_RATIO + offset) >> (32 - BITS)).to(tl.int32)


@triton.jit
def load_quantized(pointers: tl.tensor, scales: tl.tensor, start: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The fp32 moments of a block that begins at element `start` of its tensor."""
    group = tl.arange(0, pointers.shape[0] // _RUN) // (_GROUP // _RUN)
    if mask is None:
        # Scales are read in pairs, since nothing under four bytes can be prefetched.
        pairs = tl.load(tl.multiple_of((scales + start // _GROUP).to(tl.pointer_type(tl.int32)), 4) + group // 2)
        scale = tl.where(group % 2 == 0, pairs << 16, pairs & -65536).to(tl.float32, bitcast=True)[:, None]
    else:
        scale = tl.load(scales + start // _GROUP + group, mask=_runs_in(mask)).to(tl.float32)[:, None]
    levels = _by_run(tl.load(pointers, mask=mask)).to(tl.float32)
    if pointers.dtype.element_ty == tl.int8:
        values = levels * tl.abs(levels) * (scale * (1 / 127**2))
    else:
        values = (levels * levels) * (levels * levels) * (scale * (1 / 255**4))
    return tl.reshape(values, pointers.shape)


@triton.jit
def store_quantized(
    pointers: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    seed: tl.tensor,
    INDEX: tl.constexpr,
) -> None:
    """Rounds stochastically. One Philox call serves the whole tensor, so an element's noise costs one addition."""
    if mask is not None:
        values = tl.where(mask, values, 0.0)
    zero = tl.zeros((), tl.uint32)
    offset = tl.philox(seed, zero, zero, zero + _NOISE_STREAM, zero, _ROUNDS)[INDEX]
    run = tl.arange(0, values.shape[0] // _RUN)
    group, lane = run // (_GROUP // _RUN) + start // _GROUP, run[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    noise = _noise(lane, tl.cast(start, tl.uint32) * _GOLDEN_RATIO + offset, _NOISE_BITS)

    runs = _by_run(values)
    largest = _largest_in_group(runs)
    too_small = largest < _LEAST_SCALE
    root = tl.sqrt(tl.abs(runs) * tl.where(too_small, 0.0, 1 / largest)[:, None])
    if pointers.dtype.element_ty == tl.int8:
        signed = root.to(tl.uint32, bitcast=True) | runs.to(tl.uint32, bitcast=True) & 0x80000000
        levels, scale = signed.to(tl.float32, bitcast=True) * 127, tl.where(too_small, 0.0, largest)
    else:
        least = tl.where(too_small, tl.where(largest > 0, 1.0, 0.0), _LEAST_ROOT)
        levels = tl.maximum(tl.sqrt(root), least[:, None]) * 255
        scale = tl.where(too_small, least * _LEAST_SCALE, largest)
    codes = ((levels + _FIXED_POINT).to(tl.int32, bitcast=True) + noise) >> _NOISE_BITS
    tl.store(pointers, tl.reshape(codes.to(pointers.dtype.element_ty), pointers.shape), mask=mask)
    rounded = truncate(scale, _noise(group, offset << 16, 16), tl.bfloat16)
    if mask is None:
        tl.store(scales + group, rounded)
    else:
        tl.store(scales + group, rounded, mask=_runs_in(mask))
