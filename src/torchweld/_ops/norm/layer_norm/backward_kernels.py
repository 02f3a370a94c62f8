"""The norms' backward kernel. `kernels.py` explains pieces, slabs and segments."""

import triton
import triton.language as tl

from torchweld._core.kernels import drop, load, row_offset
from torchweld._core.launch import Kernel
from torchweld._ops.norm.layer_norm.forward_kernels import APPLY, MEASURE, as_gain, load_vector, op_name, sum_rows


@triton.jit
def _zero_pieces(ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr) -> tuple:
    pieces: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        pieces = pieces + (tl.zeros((ROWS, BLOCK), tl.float32),)
    return pieces


@triton.jit
def _add_pieces(sums: tl.tuple, terms: tl.tuple) -> tuple:
    pieces: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        pieces = pieces + (sums[piece] + terms[piece],)
    return pieces


@triton.jit
def _store_column_sums(partial: tl.tensor, columns: tl.tensor, sums: tl.tuple, WIDTH: tl.constexpr) -> None:
    for piece in tl.static_range(len(sums)):
        column = columns + piece * columns.shape[1]
        tl.store(partial + column, tl.sum(sums[piece], 0)[None, :], mask=column < WIDTH)


def _name(CENTER: bool, PARTS: int, PHASE: int, grad_residual: object, grad_sum: object) -> str:
    stage = "_statistics" if MEASURE.value == PHASE else ""
    return f"{op_name(CENTER, PARTS, grad_residual is not None or grad_sum is not None)}_backward{stage}_kernel"


@Kernel.named(_name)
def norm_backward_kernel(
    grad_out: tl.tensor,
    grad_out_stride: tl.tensor,
    grad_sum: tl.tensor,
    grad_sum_stride: tl.tensor,
    grad_copy: tl.tensor,
    saved: tl.tensor,
    saved_stride: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    grad_input: tl.tensor,
    grad_residual: tl.tensor,
    partials: tl.tensor,
    rows: tl.int64,
    row_sums: tl.tensor,
    PHASE: tl.constexpr,
    CENTER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RELU: tl.constexpr,
    PARTS: tl.constexpr,
    FROM_OUTPUT: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    SUM_INPUT_BIAS: tl.constexpr,
    SUM_WEIGHT: tl.constexpr,
    SUM_BIAS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SLABS: tl.constexpr,
) -> None:
    """`dx = (dy - mean(dy) - x_hat * mean(dy * x_hat)) * rstd`, where `dy` includes the weight.

    Each worker walks over many rows, prefetching the next, and keeps the column sums for the parameters' gradients in
    registers, so they cost no second pass.
    """
    worker, workers = tl.program_id(0) // SLABS, tl.num_programs(0) // SLABS
    slab = tl.program_id(0) % SLABS
    start = slab.to(tl.int64) * (BLOCK * PIECES)
    columns = start + tl.arange(0, BLOCK)[None, :]

    segment = (worker % SEGMENTS).to(tl.int64)  # A worker keeps to one.

    weights: tl.tuple = ()
    if weight is not None:
        for piece in tl.static_range(PIECES):
            weights = weights + (load_vector(weight + segment * WIDTH, columns + piece * BLOCK, ROWS, WIDTH),)
    input_bias_sums = _zero_pieces(ROWS, BLOCK, PIECES)
    weight_sums = _zero_pieces(ROWS, BLOCK, PIECES)
    bias_sums = _zero_pieces(ROWS, BLOCK, PIECES)

    for first_row in tl.range((worker - segment) * ROWS + segment, rows, workers * ROWS, num_stages=STAGES):
        row = first_row + tl.arange(0, ROWS)[:, None] * SEGMENTS
        live = row < rows
        mean = load(statistics + row * PARTS, live)
        rstd = load(statistics + row * PARTS + 1, live)

        x_hats: tl.tuple = ()
        weighted_dys: tl.tuple = ()
        weight_terms: tl.tuple = ()
        bias_terms: tl.tuple = ()
        dy_sums = tl.zeros((ROWS, BLOCK), tl.float32)
        product_sums = tl.zeros((ROWS, BLOCK), tl.float32)
        for piece in tl.static_range(PIECES):
            column = columns + piece * BLOCK
            mask = live & (column < WIDTH)
            x_hat = load(saved + row_offset(row, saved_stride, WIDTH) + column, mask)
            dy = load(grad_out + row_offset(row, grad_out_stride, WIDTH) + column, mask)
            if grad_copy is not None:
                dy += load(grad_copy + row * WIDTH + column, mask)
            if FROM_OUTPUT:
                if bias is not None:
                    x_hat -= load_vector(bias, column, ROWS, WIDTH).to(tl.float32)
                if weight is not None:
                    gamma = as_gain(weights[piece], UNIT_OFFSET)
                    x_hat = tl.where(tl.abs(gamma) > 1e-30, x_hat / gamma, 0.0)
            elif PARTS == 3:
                x_hat = (x_hat - mean - load(statistics + row * PARTS + 2, live)) * rstd
            elif CENTER:
                x_hat = (x_hat - mean) * rstd
            else:
                x_hat *= rstd
            if RELU:
                y = x_hat
                if weight is not None:
                    y *= as_gain(weights[piece], UNIT_OFFSET)
                if bias is not None:
                    y += load_vector(bias + segment * WIDTH, column, ROWS, WIDTH).to(tl.float32)
                dy = tl.where(y <= 0, 0.0, dy)
            weight_terms = weight_terms + (dy * x_hat,)
            bias_terms = bias_terms + (dy,)
            if weight is not None:
                dy *= as_gain(weights[piece], UNIT_OFFSET)
            x_hats = x_hats + (x_hat,)
            weighted_dys = weighted_dys + (dy,)
            dy_sums += dy
            product_sums += dy * x_hat
        weight_sums = _add_pieces(weight_sums, weight_terms)
        bias_sums = _add_pieces(bias_sums, bias_terms)

        if PHASE == APPLY:
            mean_dy, mean_dy_x_hat = load(row_sums + row * 2, live), load(row_sums + row * 2 + 1, live)
        elif CENTER:
            mean_dy, mean_dy_x_hat = sum_rows(dy_sums, product_sums)
        else:
            mean_dy, mean_dy_x_hat = tl.zeros((ROWS, 1), tl.float32), tl.sum(product_sums, 1)[:, None]

        if PHASE == MEASURE:
            tl.store(row_sums + (row * SLABS + slab) * 2, mean_dy, mask=live)
            tl.store(row_sums + (row * SLABS + slab) * 2 + 1, mean_dy_x_hat, mask=live)
        else:
            mean_dy *= 1.0 / WIDTH
            mean_dy_x_hat *= 1.0 / WIDTH
            input_bias_terms: tl.tuple = ()
            for piece in tl.static_range(PIECES):
                column = columns + piece * BLOCK
                mask = live & (column < WIDTH)
                grad = (weighted_dys[piece] - mean_dy - x_hats[piece] * mean_dy_x_hat) * rstd
                if grad_sum is not None:
                    grad += load(grad_sum + row_offset(row, grad_sum_stride, WIDTH) + column, mask)
                if grad_residual is not None:
                    tl.store(grad_residual + row * WIDTH + column, grad, mask=mask)
                if seed is not None:
                    grad = drop(grad, seed, threshold, factor, row, start + piece * BLOCK, WIDTH)
                if grad_input is not None:
                    tl.store(grad_input + row * WIDTH + column, grad, mask=mask)
                input_bias_terms = input_bias_terms + (grad,)
            input_bias_sums = _add_pieces(input_bias_sums, input_bias_terms)

    if PHASE != MEASURE:
        plane = worker.to(tl.int64)
        if SUM_INPUT_BIAS:
            _store_column_sums(partials + plane * WIDTH, columns, input_bias_sums, WIDTH)
            plane += workers
        if SUM_WEIGHT:
            _store_column_sums(partials + plane * WIDTH, columns, weight_sums, WIDTH)
            plane += workers
        if SUM_BIAS:
            _store_column_sums(partials + plane * WIDTH, columns, bias_sums, WIDTH)
