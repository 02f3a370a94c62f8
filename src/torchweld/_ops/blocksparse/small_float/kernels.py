"""The kernels of simulated small floats. Each program takes a flat run of elements."""

import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load, random_bits
from torchweld._core.launch import Kernel, cdiv
from torchweld._ops.blocksparse.small_float import reference

RUN = tl.constexpr(reference.RUN)


@triton.jit
def run_of(count: tl.tensor) -> tuple:
    """This program's elements, and whether all exist. A mask by a count of unknown alignment would narrow loads."""
    start = tl.program_id(0).to(tl.int64) * RUN
    return start + tl.arange(0, RUN), start + RUN <= count


@triton.jit
def read(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    index, whole = run_of(count)
    if whole:
        x = tl.load(values + index).to(tl.float32)
    else:
        x = load(values + index, index < count)
    return x


@triton.jit
def write(out: tl.tensor, x: tl.tensor, count: tl.tensor) -> None:
    index, whole = run_of(count)
    if whole:
        tl.store(out + index, x)
    else:
        tl.store(out + index, x, mask=index < count)


@triton.jit
def uniform(seed: tl.tensor) -> tl.tensor:
    """For each element of this program's run, a value strictly between 0 and 1."""
    counter = tl.program_id(0).to(tl.int64) * (RUN // 8) + tl.arange(0, RUN // 8)
    return (tl.reshape(random_bits(tl.load(seed), counter, 0), RUN).to(tl.float32) + 0.5) * (1 / 65536)


@triton.jit
def _two_to(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@Kernel
def quantize_forward_kernel(
    out: tl.tensor,
    input: tl.tensor,
    highest: tl.tensor,
    seed: tl.tensor,
    count: tl.int64,
    EXPONENTS: tl.constexpr,
    FRACTION: tl.constexpr,
    DENORMALS: tl.constexpr,
) -> None:
    """Rounds to a narrower float format in one pass, to nearest or with a `seed` stochastically."""
    x, top = read(input, count), tl.load(highest)
    bottom = tl.maximum(top - EXPONENTS + 1, -126)
    size = tl.minimum(tl.abs(x), _two_to(top) * (2.0 - 0.5**FRACTION))
    exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, bottom)
    places = size * _two_to(1 - exponent) * 2.0 ** (FRACTION - 1)  # In two steps, so that each factor is normal.
    whole = tl.floor(places)
    if seed is None:
        up = places - whole >= 0.5
    else:
        up = places - whole >= uniform(seed)
    result = tl.where(up, whole + 1, whole) * 0.5**FRACTION * _two_to(exponent)
    if not DENORMALS:
        result = tl.where(size < _two_to(bottom), 0.0, result)
    write(out, tl.where(x == x, tl.where(x < 0, -result, result), x), count)


@Kernel
def quantize_forward_statistics_kernel(
    partials: tl.tensor, input: tl.tensor, largest: tl.float32, smallest: tl.float32, count: tl.int64
) -> None:
    """From one read of a run: the counts that overflow and underflow, two moments, and the largest magnitude."""
    size = tl.abs(read(input, count))
    finite = tl.where(size < float("inf"), size, 0.0)
    amax = tl.max(finite)
    relative = finite / tl.maximum(amax, 1e-37)  # Its squares cannot overflow.
    index, _ = run_of(count)
    mean = tl.sum(relative) / tl.sum(tl.where(index < count, 1.0, 0.0))
    centered = tl.where(index < count, relative - mean, 0.0)
    partials += tl.program_id(0).to(tl.int64) * 5
    tl.store(partials, tl.sum(tl.where(size <= largest, 0.0, 1.0)))
    tl.store(partials + 1, tl.sum(tl.where((size > 0) & (size < smallest), 1.0, 0.0)))
    tl.store(partials + 2, mean)
    tl.store(partials + 3, tl.sum(centered * centered))
    tl.store(partials + 4, amax)


@Kernel
def filter_gradient_backward_kernel(
    out: tl.tensor,
    input: tl.tensor,
    scale: tl.float32,
    limit: tl.float32,
    count: tl.int64,
    INFS: tl.constexpr,
    NANS: tl.constexpr,
) -> None:
    """Zeroes infinities and NaNs, scales and clamps, in one pass."""
    x = read(input, count)
    if INFS:
        x = tl.where(tl.abs(x) == float("inf"), 0.0, x)
    if NANS:
        x = tl.where(x == x, x, 0.0)
    x *= scale
    write(out, tl.where(x > limit, limit, tl.where(x < -limit, -limit, x)), count)


def runs(tensor: Tensor) -> int:
    return cdiv(tensor.numel(), reference.RUN)


def quantize_values(
    out: Tensor, input: Tensor, highest: Tensor, seed: Tensor | None, exponents: int, fraction: int, denormals: bool
) -> None:
    quantize_forward_kernel(
        runs(out), out, input.contiguous(), highest, seed, out.numel(), EXPONENTS=exponents, FRACTION=fraction,
        DENORMALS=denormals,
    )  # fmt: skip


def measure_values(partials: Tensor, input: Tensor, largest: float, smallest: float) -> None:
    quantize_forward_statistics_kernel(runs(input), partials, input.contiguous(), largest, smallest, input.numel())


def filter_values(out: Tensor, input: Tensor, scale: float, limit: float, zero_infs: bool, zero_nans: bool) -> None:
    filter_gradient_backward_kernel(
        runs(out), out, input.contiguous(), scale, limit, out.numel(), INFS=zero_infs, NANS=zero_nans
    )
