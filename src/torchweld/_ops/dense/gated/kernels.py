"""The gated activation's kernel, which serves both directions."""

import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import drop, load, row_offset
from torchweld._core.launch import Kernel, as_rows, cdiv, dense
from torchweld._core.random import dropout_levels
from torchweld._core.tiling import tiling
from torchweld._ops.dense.gated.reference import halves

_OPS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu", "relu": "reglu"}


def _name(ACTIVATION: str, grad_out: object) -> str:
    return f"{_OPS.get(ACTIVATION, 'glu')}_{'forward' if grad_out is None else 'backward'}_kernel"


@Kernel.named(_name)
def gated_kernel(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    ACTIVATION: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`dropout(activation(gate) * up)`, or with `grad_out` both gradients, in one pass over each tensor.

    Backward computes the activation again from the gate, so forward saves no intermediate.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) % blocks * BLOCK
    column = start + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = load(gate + row_offset(row, gate_stride, WIDTH) + column, mask)
    linear = load(up + row_offset(row, up_stride, WIDTH) + column, mask)
    if grad_out is not None:
        grad = load(grad_out + row * WIDTH + column, mask)
    value, slope = activate(x, ACTIVATION, gate.dtype.element_ty == tl.float32)
    if seed is not None:
        kept = drop(tl.full(x.shape, 1.0, tl.float32), seed, threshold, factor, row, start, WIDTH)
        value, slope = value * kept, slope * kept
    if out is not None:
        tl.store(out + row * WIDTH + column, value * linear, mask=mask)
    if grad_out is not None:
        tl.store(grad_gate + row * GRAD_STRIDE + column, grad * linear * slope, mask=mask)
        tl.store(grad_up + row * GRAD_STRIDE + column, grad * value, mask=mask)


def _launch(
    gate: Tensor, up: Tensor | None, tensors: tuple[Tensor | None, ...], seed: Tensor | None, activation: str, p: float
) -> None:
    grad_stride = gate.shape[-1]
    gate, up = halves(gate, up)
    if gate.numel() == 0:
        return
    width = gate.shape[-1]
    rows, tile = gate.numel() // width, tiling(width, 1024, 2048)
    gated_kernel(
        cdiv(rows, tile["ROWS"]) * cdiv(width, tile["BLOCK"]), *as_rows(gate, width), *as_rows(up, width), *tensors,
        seed, *dropout_levels(p), rows, ACTIVATION=activation, GRAD_STRIDE=grad_stride, **tile,
    )  # fmt: skip


def gated_forward(out: Tensor, gate: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, p: float) -> None:
    _launch(gate, up, (out, None, None, None), seed, activation, p)


def gated_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
    _recompute: bool,
) -> None:
    grad_gate, grad_up, out = outputs
    _launch(gate, up, (out, dense(grad_out), *halves(grad_gate, grad_up)), seed, activation, p)
