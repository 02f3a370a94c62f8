"""Tiles and launches the adapters' kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.launch import Kernel, as_rows, cdiv
from torchweld._core.precision import dot_precision
from torchweld._core.random import dropout_levels
from torchweld._ops.dense.gated.reference import halves
from torchweld._ops.dense.lora.backward_kernels import (
    lora_backward_expand_kernel,
    lora_backward_gate_kernel,
    lora_backward_shrink_kernel,
)
from torchweld._ops.dense.lora.forward_kernels import lora_forward_expand_kernel, lora_forward_shrink_kernel


@functools.cache
def _tiling(kernel: Kernel, ranks: int, itemsize: int, input_itemsize: int) -> dict[str, int]:
    """`itemsize` is that of the products. A smaller card may get fewer stages."""
    # How far one turn of a loop sums. The tile of A or B is in fp32, and sets the shared memory.
    step = max(8192 // ranks, 128) // itemsize if input_itemsize == 2 else 32
    side = 64 if ranks * itemsize <= 256 else 32  # Of a tile that is added to, whose operands hold the whole rank.
    tilings = {
        lora_forward_shrink_kernel: {"ROWS": 32 if itemsize == 2 else 64, "COLUMNS": step, "STAGES": 4},
        lora_forward_expand_kernel: {"ROWS": side, "COLUMNS": side},
        lora_backward_shrink_kernel: {"ROWS": 64, "COLUMNS": step, "B_ROWS": step, "B_COLUMNS": 64, "STAGES": 4},
        lora_backward_expand_kernel: {
            "ROWS": side,
            "COLUMNS": side,
            "A_ROWS": min(step, 128),
            "A_COLUMNS": 64,
            "STAGES": 3,
        },
        lora_backward_gate_kernel: {"ROWS": min(step, 64), "COLUMNS": 32, "STAGES": 4},
    }
    return tilings[kernel]


def _constants(hidden: Tensor, rank: int, activations: Tensor) -> dict[str, Any]:
    precision = "ieee"
    if hidden.itemsize == 4:
        precision = dot_precision()
        if activations.itemsize == 2 and torch.version.hip is None:
            precision = "tf32x3"  # As accurate as fp32, on tensor cores.
    return {"RANK": rank, "RANKS": hidden.shape[-1], "PRECISION": precision}


def _rows(tensor: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    rows, stride = as_rows(tensor, width)
    return rows, width if stride is None else stride


def _contiguous(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([tensor.contiguous() for tensor in tensors])


def lora_forward(
    hidden: Tensor,
    results: Sequence[Tensor],
    input: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scales: Sequence[float],
    seed: Tensor | None,
    p: float,
    _dtype: torch.dtype,
) -> None:
    (rank, width), widths = a[0].shape, tuple([factor.shape[0] for factor in b])
    rows, constants = input.numel() // width, _constants(hidden, rank, input)
    sizes = hidden.shape[-1], hidden.itemsize, input.itemsize
    tile = _tiling(lora_forward_shrink_kernel, *sizes)
    lora_forward_shrink_kernel(
        cdiv(rows, tile["ROWS"]) * len(a), hidden, *_rows(input, width), _contiguous(a), seed, *dropout_levels(p), rows,
        WIDTH=width, **constants, **tile,
    )  # fmt: skip
    tile = _tiling(lora_forward_expand_kernel, *sizes)
    tiles = sum([cdiv(one, tile["COLUMNS"]) for one in widths])
    lora_forward_expand_kernel(
        cdiv(rows, tile["ROWS"]) * tiles, hidden, tuple(results), _contiguous(b), widths, tuple(scales), rows,
        TILES=tiles, **constants, **tile,
    )  # fmt: skip


def lora_backward(
    _: None,
    grad_input: Tensor | None,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    grad_a: Sequence[Tensor],
    grad_b: Sequence[Tensor],
    grads: Sequence[Tensor],
    hidden: Tensor,
    input: Tensor | None,
    up: Tensor | None,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scales: Sequence[float],
    seed: Tensor | None,
    p: float,
    activation: str,
) -> None:
    (rank, width), widths = a[0].shape, tuple([factor.shape[0] for factor in b])
    rows, constants = grads[0].numel() // widths[0], _constants(hidden, rank, grads[0])
    hidden, sizes = hidden.contiguous(), (hidden.shape[-1], hidden.itemsize, grads[0].itemsize)
    grad_hidden, (upstream, strides) = torch.empty_like(hidden), zip(*map(_rows, grads, widths), strict=True)
    tile = _tiling(lora_backward_shrink_kernel, *sizes)
    by_columns = sum([cdiv(one, tile["B_COLUMNS"]) for one in widths]) if grad_b else 0
    lora_backward_shrink_kernel(
        cdiv(rows, tile["ROWS"]) * len(b) + by_columns, grad_hidden, tuple(grad_b) or None, upstream, strides, hidden,
        _contiguous(b), widths, tuple(scales), rows, **constants, **tile,
    )  # fmt: skip
    if grad_input is None and not grad_a:
        return
    shared = seed, *dropout_levels(p), rows
    if activation and input is not None:
        tile = _tiling(lora_backward_gate_kernel, *sizes)
        (gate, up), gate_grads = halves(input, up), (None, None) if grad_gate is None else halves(grad_gate, grad_up)
        lora_backward_gate_kernel(
            cdiv(width, tile["COLUMNS"]), grad_hidden, grad_input, *gate_grads, input.shape[-1],
            grad_a[0] if grad_a else None, *_rows(gate, width), *_rows(up, width), a[0].contiguous(), *shared,
            ACTIVATION=activation, WIDTH=width, **constants, **tile,
        )  # fmt: skip
        return
    tile = _tiling(lora_backward_expand_kernel, *sizes)
    tiles = 0 if grad_input is None else cdiv(rows, tile["ROWS"]) * cdiv(width, tile["COLUMNS"])
    lora_backward_expand_kernel(
        cdiv(width, tile["A_COLUMNS"]) * len(grad_a) + tiles, grad_hidden, grad_input, tuple(grad_a) or None,
        *_rows(input, width), _contiguous(a), *shared, WIDTH=width, **constants, **tile,
    )  # fmt: skip
