"""The norms' forward kernel. `kernels.py` explains pieces, slabs and segments."""

import triton
import triton.language as tl

from torchweld._core.kernels import drop, load, row_offset
from torchweld._core.launch import Kernel

# The phases: a whole row at once, or the two launches over a row that is cut into slabs.
WHOLE, MEASURE, APPLY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def sum_rows(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The row sums of two tiles, in one exchange between warps."""
    first, second = tl.split(tl.sum(tl.join(first, second), 1))
    return first[:, None], second[:, None]


@triton.jit
def load_vector(vector: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loaded once for each row of the tile, it gets the tile's layout, and needs no trip through shared memory."""
    column = tl.broadcast_to(column, ROWS, column.shape[1])
    return tl.load(vector + column, mask=column < WIDTH, other=0.0)


@triton.jit
def as_gain(weight: tl.tensor, UNIT_OFFSET: tl.constexpr) -> tl.tensor:
    gain = weight.to(tl.float32)
    if UNIT_OFFSET:
        gain += 1.0
    return gain


def op_name(center: bool, parts: int, adds: bool = False) -> str:
    if parts == 3:
        return "segment_layer_norm"
    return ("add_" if adds else "") + ("layer_norm" if center else "rms_norm")


def _name(CENTER: bool, PARTS: int, PHASE: int, residual: object) -> str:
    stage = "_statistics" if MEASURE.value == PHASE else ""
    return f"{op_name(CENTER, PARTS, residual is not None)}_forward{stage}_kernel"


@Kernel.named(_name)
def norm_forward_kernel(
    input: tl.tensor,
    input_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    out: tl.tensor,
    total: tl.tensor,
    copy: tl.tensor,
    rows: tl.int64,
    eps: tl.float32,
    statistics: tl.tensor,
    PHASE: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    CENTER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RELU: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SLABS: tl.constexpr,
) -> None:
    """`norm(residual + dropout(input + input_bias)) * weight + bias`, with each row's mean and rstd.

    The rows stay in registers between the statistics and the output, so each tensor is read once.
    """
    row = (tl.program_id(0) // SLABS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slab = tl.program_id(0) % SLABS
    start = slab.to(tl.int64) * (BLOCK * PIECES)
    columns = start + tl.arange(0, BLOCK)[None, :]
    live = row < rows

    pieces: tl.tuple = ()
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for piece in tl.static_range(PIECES):
        column = columns + piece * BLOCK
        mask = live & (column < WIDTH)
        x = load(input + row_offset(row, input_stride, WIDTH) + column, mask)
        if residual is not None:
            skipped = load(residual + row_offset(row, residual_stride, WIDTH) + column, mask)
            if input_bias is not None:
                x += load_vector(input_bias, column, ROWS, WIDTH).to(tl.float32)
            if seed is not None:
                x = drop(x, seed, threshold, factor, row, start + piece * BLOCK, WIDTH)
            x += skipped
            if total is not None:
                # Backward reads the stored sum, so that is what must be normalized.
                x = x.to(total.dtype.element_ty)
                tl.store(total + row * WIDTH + column, x, mask=mask)
                x = x.to(tl.float32)
        pieces = pieces + (x,)
        sums += x

    if PHASE == APPLY:
        mean = load(statistics + row * PARTS, live)
        rstd = load(statistics + row * PARTS + 1, live)
    else:
        count = tl.minimum(WIDTH - start, BLOCK * PIECES).to(tl.float32)
        inverse_count = 1.0 / count
        mean = tl.zeros((ROWS, 1), tl.float32)
        if PARTS == 3:  # A product would be fused into the subtractions, which would then miss its rounding.
            mean = tl.div_rn(tl.sum(sums, 1)[:, None], count)
        elif CENTER:
            mean = tl.sum(sums, 1)[:, None] * inverse_count
        errors = tl.zeros((ROWS, BLOCK), tl.float32)
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for piece in tl.static_range(PIECES):
            deviation = tl.where(columns + piece * BLOCK < WIDTH, pieces[piece] - mean, 0.0)
            errors += deviation
            squares += deviation * deviation
        if CENTER:
            # The deviations sum to the mean's rounding error. Removing it makes a constant row normalize to zero.
            error, m2 = sum_rows(errors, squares)
            if PARTS == 3 and PHASE == WHOLE:
                remainder = error * inverse_count
                tl.store(statistics + row * PARTS + 2, remainder, mask=live)
            else:
                # Under a mean smaller than the spread, the deviations' own rounding outweighs what they correct.
                mean += tl.where(mean * mean > m2 * inverse_count, error * inverse_count, 0.0)
            m2 = tl.maximum(m2 - error * error * inverse_count, 0.0, tl.PropagateNan.ALL)
        else:
            m2 = tl.sum(squares, 1)[:, None]
        variance = tl.div_rn(m2, count)
        rstd = tl.rsqrt(variance + eps)
        if out.dtype.element_ty == tl.float32:
            # The approximate root is off by up to two roundings, which only fp32 would show.
            rstd = tl.div_rn(1.0, tl.sqrt_rn(variance + eps))
        tl.store(statistics + (row * SLABS + slab) * PARTS, mean, mask=live)
        tl.store(statistics + (row * SLABS + slab) * PARTS + 1, variance if PHASE == MEASURE else rstd, mask=live)

    if PHASE != MEASURE:
        for piece in tl.static_range(PIECES):
            column = columns + piece * BLOCK
            y = pieces[piece] - mean
            if PARTS == 3 and PHASE == WHOLE:
                y -= remainder
            y *= rstd
            if weight is not None:
                y *= as_gain(load_vector(weight + row % SEGMENTS * WIDTH, column, ROWS, WIDTH), UNIT_OFFSET)
            if bias is not None:
                y += load_vector(bias + row % SEGMENTS * WIDTH, column, ROWS, WIDTH).to(tl.float32)
            if RELU:
                y = tl.where(y <= 0, 0.0, y)
            tl.store(out + row * WIDTH + column, y, mask=live & (column < WIDTH))
            if copy is not None:
                tl.store(copy + row * WIDTH + column, y, mask=live & (column < WIDTH))
