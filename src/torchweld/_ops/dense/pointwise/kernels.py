"""The pointwise kernels. They see a tensor as rows as wide as the bias, or of `_FLAT_WIDTH` if there is none."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import drop, load, sum_partials
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.random import dropout_levels
from torchweld._core.tiling import tiling

_FLAT_WIDTH = 1024


def _op(activation: str, bias: bool, dropout: bool, residual: bool = False) -> str:
    """The steps that a variant fuses, such as `bias_gelu` or `bias_dropout_add`."""
    steps = {"bias": bias, activation.partition(":")[0]: activation != "identity", "dropout": dropout, "add": residual}
    return "_".join(step for step, present in steps.items() if present) or "copy"


def _forward_name(ACTIVATION: str, bias: object, seed: object, residual: object) -> str:
    return f"{_op(ACTIVATION, bias is not None, seed is not None, residual is not None)}_forward_kernel"


def _backward_name(ACTIVATION: str, bias: object, partials: object, seed: object) -> str:
    return f"{_op(ACTIVATION, bias is not None or partials is not None, seed is not None)}_backward_kernel"


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's band of rows and first column."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK


@triton.jit
def _tile(place: tl.tuple, RAGGED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Only a `RAGGED` tile may end inside a row. Its mask can change at any element, which forbids wide loads."""
    band, start, elements = place
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = start + tl.arange(0, BLOCK)[None, :]
    offset = row * WIDTH + column
    return row, column, offset, (column < WIDTH) & ((offset if RAGGED else row * WIDTH) < elements)


@triton.jit
def _forward_tile(
    tensors: tl.tuple,
    dropout: tl.tuple,
    place: tl.tuple,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    input, bias, residual, seed, out = tensors
    row, column, offset, mask = _tile(place, RAGGED, WIDTH, ROWS, BLOCK)
    x = load(input + offset, mask)
    if residual is not None:
        skipped = load(residual + offset, mask)
    if bias is not None:
        x += load(bias + column, column < WIDTH)
    x, _ = activate(x, ACTIVATION, out.dtype.element_ty == tl.float32)
    if seed is not None:
        x = drop(x, seed, dropout[0], dropout[1], row, place[1], WIDTH)
    if residual is not None:
        x += skipped
    tl.store(out + offset, x, mask=mask)


@Kernel.named(_forward_name)
def pointwise_forward_kernel(
    input: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    elements: tl.int64,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`residual + dropout(activation(input + bias))` in one pass. Dropout's mask is never stored."""
    band, start = _locate(WIDTH, BLOCK)
    dropout, place = (threshold, factor), (band, start, elements)
    if bias is None and (band + 1) * ROWS * WIDTH > elements:
        _forward_tile((input, bias, residual, seed, out), dropout, place, True, ACTIVATION, WIDTH, ROWS, BLOCK)
    else:
        _forward_tile((input, bias, residual, seed, out), dropout, place, False, ACTIVATION, WIDTH, ROWS, BLOCK)


@triton.jit
def _backward_tile(
    tensors: tl.tuple,
    dropout: tl.tuple,
    place: tl.tuple,
    RAGGED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    grad_out, input, bias, seed, grad_input, out = tensors
    row, column, offset, mask = _tile(place, RAGGED, WIDTH, ROWS, BLOCK)
    grad = load(grad_out + offset, mask)
    if input is not None:
        x = load(input + offset, mask)
    if seed is not None:
        grad = drop(grad, seed, dropout[0], dropout[1], row, place[1], WIDTH)
    if input is not None:
        if bias is not None:
            x += load(bias + column, column < WIDTH)
        x, slope = activate(x, ACTIVATION, grad_out.dtype.element_ty == tl.float32)
        grad *= slope
        if out is not None:
            if seed is not None:
                x = drop(x, seed, dropout[0], dropout[1], row, place[1], WIDTH)
            tl.store(out + offset, x, mask=mask)
    if grad_input is not None:
        tl.store(grad_input + offset, grad, mask=mask)
    return grad


@Kernel.named(_backward_name)
def pointwise_backward_kernel(
    grad_out: tl.tensor,
    input: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    grad_input: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    elements: tl.int64,
    ACTIVATION: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The input's gradient and the bias's in one pass, and on request the forward result again.

    For the bias's gradient a program takes `STEPS` tiles, so that writing its partial sums is a small share.
    """
    band, start = _locate(WIDTH, BLOCK)
    dropout = threshold, factor
    if partials is not None:
        sums = tl.zeros((ROWS, BLOCK), tl.float32)
        for step in tl.range(STEPS, num_stages=STAGES):
            sums += _backward_tile(
                (grad_out, input, bias, seed, grad_input, out), dropout, (band * STEPS + step, start, elements),
                False, ACTIVATION, WIDTH, ROWS, BLOCK,
            )  # fmt: skip
        column = start + tl.arange(0, BLOCK)
        tl.store(partials + band * WIDTH + column, tl.sum(sums, 0), mask=column < WIDTH)
    elif bias is None and (band + 1) * ROWS * WIDTH > elements:
        _backward_tile(
            (grad_out, input, bias, seed, grad_input, out), dropout, (band, start, elements),
            True, ACTIVATION, WIDTH, ROWS, BLOCK,
        )  # fmt: skip
    else:
        _backward_tile(
            (grad_out, input, bias, seed, grad_input, out), dropout, (band, start, elements),
            False, ACTIVATION, WIDTH, ROWS, BLOCK,
        )  # fmt: skip


def _forward_tiling(width: int) -> dict[str, int]:
    return tiling(width, 1024, 2048, 8)


def _backward_tiling(width: int, sums_columns: bool) -> dict[str, int]:
    if sums_columns:
        return {**tiling(width, 64, 2048, 8), "STEPS": 4, "STAGES": 3}
    return {**_forward_tiling(width), "STEPS": 1, "STAGES": 1}


def pointwise_forward(
    out: Tensor,
    input: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
) -> None:
    elements, width = input.numel(), _FLAT_WIDTH if bias is None else bias.numel()
    if elements == 0:
        return
    tile = _forward_tiling(width)
    programs = cdiv(elements, width * tile["ROWS"]) * cdiv(width, tile["BLOCK"])
    tensors = input.contiguous(), dense(bias), dense(residual), seed, out
    pointwise_forward_kernel(programs, *tensors, *dropout_levels(p), elements, ACTIVATION=activation, **tile)


def pointwise_backward(
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
    grad_out: Tensor,
    input: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
    *_dtypes: torch.dtype | None,
) -> None:
    grad_input, grad_bias, out = outputs
    elements, width = grad_out.numel(), _FLAT_WIDTH if bias is None and grad_bias is None else grad_out.shape[-1]
    if width == 0:
        return
    tile = _backward_tiling(width, grad_bias is not None)
    bands = cdiv(elements, width * tile["ROWS"] * tile["STEPS"])
    partials = None if grad_bias is None else grad_out.new_empty(1, bands, width, dtype=torch.float32)
    tensors = grad_out.contiguous(), dense(input), dense(bias), seed, grad_input, out, partials
    programs = bands * cdiv(width, tile["BLOCK"])
    pointwise_backward_kernel(programs, *tensors, *dropout_levels(p), elements, ACTIVATION=activation, **tile)
    if partials is not None and grad_bias is not None:
        sum_partials("bias", partials, grad_bias)
