"""The LSTM's kernels: one launch for each step and direction.

A small dense layer's recurrent product is done inside the cell's kernel, because launches are most of a step's time.
Otherwise cuBLAS or the block-sparse product does it first. Backward recomputes the gates from `saved`: the sums of
both products, normalised if there is a `gain`, and before the gain and the bias.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import load, sum_partials, tanh
from torchweld._core.launch import Kernel, cdiv, dense, next_power_of_2
from torchweld._core.precision import dot_precision
from torchweld._core.products import product_into
from torchweld._ops.blocksparse.matmul.kernels import multiplier
from torchweld._ops.blocksparse.matmul.layout import find_layout


@triton.jit
def _locate(rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr) -> tuple:
    blocks: tl.constexpr = (WIDTH + UNITS - 1) // UNITS
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) % blocks * UNITS
    unit = first + tl.arange(0, UNITS)[None, :]
    return row, first, unit, (row < rows) & (unit < WIDTH)


@triton.jit
def _load_gates(start: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """The input, forget, cell and output gates' parts of a row."""
    return load(start, mask), load(start + WIDTH, mask), load(start + 2 * WIDTH, mask), load(start + 3 * WIDTH, mask)


@triton.jit
def _add_gates(a: tl.tuple, b: tl.tuple) -> tuple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@triton.jit
def _multiply_gates(a: tl.tuple, b: tl.tuple) -> tuple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@triton.jit
def _gates(
    sums: tl.tuple, gain: tl.tensor, bias: tl.tensor, forget_bias: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    """The four gates, and their slopes."""
    if gain is not None:
        sums = _multiply_gates(sums, _load_gates(gain + unit, unit < WIDTH, WIDTH))
    if bias is not None:
        sums = _add_gates(sums, _load_gates(bias + unit, unit < WIDTH, WIDTH))
    i, i_slope = activate(sums[0], "sigmoid", True)
    f, f_slope = activate(sums[1] + forget_bias, "sigmoid", True)
    o, o_slope = activate(sums[3], "sigmoid", True)
    g = tanh(sums[2])
    return (i, f, g, o), (i_slope, f_slope, 1 - g * g, o_slope)


@triton.jit
def _mean(values: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True) / WIDTH


@Kernel
def lstm_forward_kernel(
    hidden: tl.tensor,
    cell: tl.tensor,
    saved: tl.tensor,
    rstds: tl.tensor,
    projected: tl.tensor,
    last_cell: tl.tensor,
    recurrent: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    forget_bias: tl.float32,
    eps: tl.float32,
    rows: tl.int64,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One time step: the recurrent product, the gates' norms, the activations and the new cell, in one launch.

    `recurrent` is the last hidden state if there is a `weight`, and otherwise the product of the two.
    """
    row, first, unit, mask = _locate(rows, WIDTH, ROWS, UNITS)
    at, wide = row * WIDTH + unit, row * (4 * WIDTH) + unit
    sums, c = _load_gates(projected + wide, mask, WIDTH), load(last_cell + at, mask)
    if weight is not None:
        lane = tl.arange(0, 4 * UNITS)[None, :]  # A unit's four gates are adjacent, so that they split in registers.
        weights = weight + (lane % 4 * WIDTH + first + lane // 4) * WIDTH
        total = tl.zeros((ROWS, 4 * UNITS), tl.float32)
        for start in range(0, WIDTH, STEP):
            across, down = start + tl.arange(0, STEP)[None, :], start + tl.arange(0, STEP)[:, None]
            h = tl.load(recurrent + row * WIDTH + across, mask=(row < rows) & (across < WIDTH), other=0.0)
            w = tl.load(weights + down, mask=(down < WIDTH) & (first + lane // 4 < WIDTH), other=0.0)
            total = tl.dot(h, w, total, input_precision=PRECISION)
        even, odd = tl.split(tl.reshape(total, ROWS, UNITS, 2, 2))
        i, g = tl.split(even)
        f, o = tl.split(odd)
        sums = _add_gates(sums, (i, f, g, o))
    elif recurrent is not None:
        sums = _add_gates(sums, _load_gates(recurrent + wide, mask, WIDTH))
    if gain is not None:
        normalized: tl.tuple = ()
        for index in tl.static_range(4):
            centered = sums[index] - _mean(sums[index], mask, WIDTH)
            rstd = 1.0 / tl.sqrt_rn(_mean(centered * centered, mask, WIDTH) + eps)
            tl.store(rstds + row * 4 + index, rstd)
            normalized = normalized + (centered * rstd,)
        sums = normalized
    if saved is not None:
        for index in tl.static_range(4):
            tl.store(saved + wide + index * WIDTH, sums[index], mask=mask)
    gates, _ = _gates(sums, gain, bias, forget_bias, unit, WIDTH)
    c = gates[1] * c + gates[0] * gates[2]
    tl.store(cell + at, c, mask=mask)
    tl.store(hidden + at, gates[3] * tanh(c), mask=mask)


@Kernel
def lstm_backward_kernel(
    grad_sums: tl.tensor,
    grad_last_cell: tl.tensor,
    grad_hidden: tl.tensor,
    grad_cell: tl.tensor,
    saved: tl.tensor,
    rstds: tl.tensor,
    last_cell: tl.tensor,
    recurrent: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    forget_bias: tl.float32,
    rows: tl.int64,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One time step of the gradient, in one launch. It computes the gates and the cell again from `saved`.

    `recurrent` is the next step's `grad_sums` if there is a `weight`, and otherwise the product of the two.
    `partials` gather the gain's and the bias's gradients over time, for each row.
    """
    row, _first, unit, mask = _locate(rows, WIDTH, ROWS, UNITS)
    at, wide = row * WIDTH + unit, row * (4 * WIDTH) + unit
    sums, last = _load_gates(saved + wide, mask, WIDTH), load(last_cell + at, mask)
    dh, dc = load(grad_hidden + at, mask), load(grad_cell + at, mask)
    if weight is not None:
        part = tl.arange(0, 4)[:, None, None] * WIDTH  # The tile is too small to share, so each warp sums one gate.
        total = tl.zeros((4, ROWS, UNITS), tl.float32)
        for start in range(0, WIDTH, STEP):
            across, down = start + tl.arange(0, STEP)[None, None, :], start + tl.arange(0, STEP)[None, :, None]
            live = (row[None, :, :] < rows) & (across < WIDTH)
            next_grads = tl.load(recurrent + row[None, :, :] * (4 * WIDTH) + part + across, mask=live, other=0.0)
            real = (down < WIDTH) & (unit[None, :, :] < WIDTH)
            w = tl.load(weight + (part + down) * WIDTH + unit[None, :, :], mask=real, other=0.0)
            total = tl.dot(next_grads, w, total, input_precision=PRECISION)
        dh += tl.sum(total, 0)
    elif recurrent is not None:
        dh += load(recurrent + at, mask)
    gates, slopes = _gates(sums, gain, bias, forget_bias, unit, WIDTH)
    tanh_c = tanh(gates[1] * last + gates[0] * gates[2])
    dc += dh * gates[3] * (1 - tanh_c * tanh_c)
    tl.store(grad_last_cell + at, dc * gates[1], mask=mask)
    grads = _multiply_gates(slopes, (dc * gates[2], dc * last, dc * gates[0], dh * tanh_c))
    for index in tl.static_range(4):
        grad = grads[index]
        if gain is not None:
            for_gain = partials + wide + index * WIDTH
            for_bias = for_gain + rows * (4 * WIDTH)
            gain_total, bias_total = load(for_gain, mask) + grad * sums[index], load(for_bias, mask) + grad
            tl.debug_barrier()  # Another thread may store what this one has loaded.
            tl.store(for_gain, gain_total, mask=mask)
            tl.store(for_bias, bias_total, mask=mask)
            grad *= load(gain + unit + index * WIDTH, unit < WIDTH)
            grad -= _mean(grad, mask, WIDTH) + sums[index] * _mean(grad * sums[index], mask, WIDTH)
            grad *= tl.load(rstds + row * 4 + index)
        tl.store(grad_sums + wide + index * WIDTH, grad, mask=mask)


class Tile(NamedTuple):
    rows: int
    units: int
    step: int
    warps: int
    stages: int


# With the product inside. At batch 64 and width 512 these make about one program for each of an H100's multiprocessors.
FUSED = {"forward": Tile(16, 16, 128, 4, 4), "backward": Tile(16, 16, 128, 4, 4)}
# Bounds `rows * (width * itemsize) ** 2`. Past it, small tiles read the weight too often, and cuBLAS takes over.
MOST_FUSED_WORK = 2**28


def _tiling(rows: int, width: int, itemsize: int, role: str, normalized: bool) -> tuple[int, dict[str, Any]]:
    """The count of programs, and their constants. `role` is empty unless the product is inside."""
    units = max(next_power_of_2(width), 16)
    if role:
        tile = FUSED[role]._replace(step=min(FUSED[role].step * 2 // itemsize, units))
    elif normalized:
        tile = Tile(1, units, 0, min(max(units // 128, 1), 16), 1)
    else:
        tile = Tile(1024 // min(units, 256), min(units, 256), 0, 4, 1)
    return cdiv(rows, tile.rows) * cdiv(width, tile.units), {
        "PRECISION": dot_precision(), "WIDTH": width, "ROWS": tile.rows, "UNITS": tile.units, "STEP": tile.step,
        "num_warps": tile.warps, "num_stages": tile.stages,
    }  # fmt: skip


def _recurrence(
    like: Tensor, weight: Tensor, key: str, role: str, normalized: bool
) -> tuple[int, dict[str, Any], Callable[[Tensor], tuple[Tensor, Tensor | None]]]:
    """A step's programs and constants, and what gives its `recurrent` and `weight`. `like` is a hidden state."""
    (rows, width), weight, backward = like.shape, weight.contiguous(), role == "backward"
    if not key and not normalized and rows * (width * like.itemsize) ** 2 <= MOST_FUSED_WORK:
        return *_tiling(rows, width, like.itemsize, role, False), lambda operand: (operand, weight)
    out, matrix = like.new_empty(rows, width if backward else 4 * width), weight if backward or key else weight.t()
    launch = None
    if key:
        launch = multiplier(
            out[None], weight, None, find_layout(key), transposed=backward, features_first=False, backward=backward
        )

    def multiply(operand: Tensor) -> tuple[Tensor, None]:
        if launch is None:
            product_into(out, operand, matrix)
        else:
            launch(operand[None])
        return out, None

    return *_tiling(rows, width, like.itemsize, "", normalized), multiply


def _by_step(tensor: Tensor | None, steps: int) -> Any:
    return [None] * steps if tensor is None else tensor.contiguous().unbind()


def lstm_forward(
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    projected: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    key: str,
    forget_bias: float,
    eps: float,
    _for_backward: bool,
) -> None:
    if hidden.numel() == 0:
        return
    programs, constants, multiply = _recurrence(hidden, weight, key, "forward", gain is not None)
    hiddens, cells, saved, rstds, sums = (_by_step(tensor, len(projected)) for tensor in (*outputs, projected))
    shared, hidden = (dense(gain), dense(bias), forget_bias, eps, len(hidden)), hidden.contiguous()
    cells[0].copy_(cell)
    for step, out in enumerate(hiddens):
        last_cell, next_cell = cells[step % len(cells)], cells[(step + 1) % len(cells)]
        lstm_forward_kernel(
            programs, out, next_cell, saved[step], rstds[step], sums[step], last_cell, *multiply(hidden), *shared,
            **constants,
        )  # fmt: skip
        hidden = out


def lstm_backward(
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    grad_hiddens: Tensor,
    grad_cell: Tensor,
    cells: Tensor,
    saved: Tensor,
    rstds: Tensor | None,
    weight: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    key: str,
    forget_bias: float,
) -> None:
    grad_sums, grad_first_cell, grad_gain, grad_bias = outputs
    steps, rows, width = grad_hiddens.shape
    partials = None if gain is None else cells.new_zeros(2, rows, 4 * width)
    if rows:
        programs, constants, multiply = _recurrence(grad_hiddens[0], weight, key, "backward", gain is not None)
        grads, hidden_grads, sums, rstd, cell = (
            _by_step(t, steps) for t in (grad_sums, grad_hiddens, saved, rstds, cells)
        )
        cell_grads = grad_first_cell, torch.empty_like(grad_first_cell)  # They take turns, so no step reads its output.
        cell_grads[steps % 2].copy_(grad_cell)
        grads[steps].zero_()
        shared = partials, dense(gain), dense(bias), forget_bias, rows
        for step in reversed(range(steps)):
            lstm_backward_kernel(
                programs, grads[step], cell_grads[step % 2], hidden_grads[step], cell_grads[1 - step % 2], sums[step],
                rstd[step], cell[step], *multiply(grads[step + 1]), *shared, **constants,
            )  # fmt: skip
    if partials is not None and grad_gain is not None and grad_bias is not None:
        sum_partials("lstm", partials, grad_gain, grad_bias)


def lstm_gates_forward(
    outputs: tuple[Tensor, Tensor], gates: Tensor, cell: Tensor, bias: Tensor | None, forget_bias: float
) -> None:
    rows, width = cell.shape[:-1].numel(), cell.shape[-1]
    programs, constants = _tiling(rows, width, gates.itemsize, "", False)
    lstm_forward_kernel(
        programs, *outputs, None, None, dense(gates), dense(cell), None, None, None, dense(bias), forget_bias, 0.0,
        rows, **constants,
    )  # fmt: skip


def lstm_gates_backward(
    outputs: tuple[Tensor, Tensor],
    grad_hidden: Tensor,
    grad_cell: Tensor,
    gates: Tensor,
    cell: Tensor,
    bias: Tensor | None,
    forget_bias: float,
) -> None:
    rows, width = cell.shape[:-1].numel(), cell.shape[-1]
    programs, constants = _tiling(rows, width, gates.itemsize, "", False)
    lstm_backward_kernel(
        programs, *outputs, dense(grad_hidden), dense(grad_cell), dense(gates), None, dense(cell), None, None, None,
        None, dense(bias), forget_bias, rows, **constants,
    )  # fmt: skip
