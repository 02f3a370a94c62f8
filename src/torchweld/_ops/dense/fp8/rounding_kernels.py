"""Device functions that scale values and round them to FP8."""

import triton
import triton.language as tl

from torchweld._ops.dense.fp8 import formats

E4M3, E5M2 = tl.constexpr(formats.LARGEST[formats.VALUES]), tl.constexpr(formats.LARGEST[formats.GRADIENTS])
_SMALLEST_MAXIMUM = tl.constexpr(formats.SMALLEST_MAXIMUM)
_PAIR_OF_E4M3 = tl.constexpr("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;")
_PAIR_OF_E5M2 = tl.constexpr("cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;")


@triton.jit
def scale_for(maximum: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.maximum(maximum, _SMALLEST_MAXIMUM) * (1.0 / LARGEST)


@triton.jit
def inverse(scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, scale)


@triton.jit
def raise_scale(scale: tl.tensor, least: tl.tensor) -> None:
    """Positive floats are ordered as their bits are. A maximum does not depend on order, so this is repeatable."""
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)), least.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _encode(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The bits that the hardware's conversion gives: to nearest, with ties to even."""
    MANTISSA: tl.constexpr = 3 if LARGEST == E4M3 else 2
    BIAS: tl.constexpr = 7 if LARGEST == E4M3 else 15
    SHIFT: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(tl.abs(x), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + ((1 << SHIFT - 1) - 1) + (bits >> SHIFT & 1)) >> SHIFT) - (127 - BIAS << MANTISSA)
    # Adding this power of two leaves the count of subnormal steps in the last bits.
    subnormal = (magnitude + 2.0 ** (SHIFT + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x != x, 0x7F, tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal))
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def to_fp8(x: tl.tensor, like: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Rounds for a store through the pointer `like`. That points to bytes where Triton's conversion cannot be used."""
    if like.dtype.element_ty == tl.uint8:
        rounded = _encode(x, LARGEST)
    else:
        rounded = x.to(like.dtype.element_ty)
    return rounded


@triton.jit
def to_fp8_pairs(first: tl.tensor, second: tl.tensor, like: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """`to_fp8` of two tiles, as 16-bit integers that hold one value of each."""
    if like.dtype.element_ty == tl.uint8:
        pairs = (_encode(first, LARGEST).to(tl.int32) | _encode(second, LARGEST).to(tl.int32) << 8).to(tl.int16)
    else:
        pairs = tl.inline_asm_elementwise(
            _PAIR_OF_E4M3 if LARGEST == E4M3 else _PAIR_OF_E5M2, "=h,r,r", [first, second], tl.int16, True, 1
        )
    return pairs


@triton.jit
def stacked_rows(parts: tl.tuple, starts: tl.tuple, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where these rows begin, in contiguous matrices that count as one. `starts` holds each one's first row."""
    pointers = parts[0] + row * width
    for part in tl.static_range(1, len(parts)):
        pointers = tl.where(row >= starts[part], parts[part] + (row - starts[part]) * width, pointers)
    return pointers


@triton.jit
def turns(count: tl.tensor, stale: tl.tensor) -> tl.tensor:
    """How many of `count` tiles this program takes. With a flag, few programs share them, and only if it is raised."""
    if stale is None:
        mine = 1
    else:
        mine = tl.cdiv(tl.where(tl.load(stale) != 0, count, 0) - tl.program_id(0), tl.num_programs(0))
    return mine
