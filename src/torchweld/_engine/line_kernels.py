"""Sums along one axis of many tensors at once, for factored second moments."""

import itertools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import Kernel, cdiv
from torchweld._engine import tables
from torchweld._engine.kernels import Column, address, load_scale, preprocess
from torchweld._engine.rule import Flags

_ROW_TILE = {"LINES": 8, "STEP": 512, "num_warps": 8}
_COLUMN_TILE = {"LINES": 32, "STEP": 128, "num_warps": 8}


@Kernel
def adafactor_step_line_sums_kernel(
    owners: tl.tensor,
    shapes: tl.tensor,
    column: tl.tensor,
    unscale: tl.tensor,
    clip: tl.tensor,
    sums: tl.tensor,
    ON: tl.constexpr,
    SQUARE: tl.constexpr,
    ADJACENT: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Sums rows or columns of squared gradients, for many tensors in one launch. The squares are never stored."""
    owner = tl.load(owners + tl.program_id(0))
    shape = shapes + owner * 5
    first_program, first_line, lines = tl.load(shape), tl.load(shape + 1), tl.load(shape + 2)
    length, inner = tl.load(shape + 3), tl.load(shape + 4)
    source = address(column, owner).to(column.dtype)
    before, after = load_scale(unscale), load_scale(clip)
    line = (tl.program_id(0) - first_program) * LINES + tl.arange(0, LINES)
    # Whichever axis is adjacent in memory comes last, so that loads coalesce.
    if ADJACENT:
        starts, live, along = line[:, None] * length, line[:, None] < lines, tl.arange(0, STEP)[None, :]
        totals = tl.zeros((LINES, STEP), tl.float32)
    else:
        starts = (line // inner * (length - 1) * inner + line)[None, :]
        live, along = line[None, :] < lines, tl.arange(0, STEP)[:, None]
        totals = tl.zeros((STEP, LINES), tl.float32)
    for first in range(0, length, STEP):
        offset = first + along if ADJACENT else (first + along) * inner
        x = tl.load(source + starts + offset, mask=live & (first + along < length), other=0.0).to(tl.float32)
        if SQUARE:
            x = preprocess(x, before, after, ON)
            x *= x
        totals += x
    tl.store(sums + first_line + line, tl.sum(totals, 1 if ADJACENT else 0), mask=line < lines)


def line_sums(
    column: Column,
    shapes: Sequence[tuple[int, int, int]],
    square: bool,
    flags: Flags,
    unscale: Tensor | None,
    clip: Tensor | None,
) -> Tensor:
    device = column.device
    adjacent = all(inner == 1 for _, _, inner in shapes)
    tile = _ROW_TILE if adjacent else _COLUMN_TILE
    lines = [outer * inner for outer, _, inner in shapes]
    programs = [cdiv(count, tile["LINES"]) for count in lines]
    firsts = zip(itertools.accumulate(programs, initial=0), itertools.accumulate(lines, initial=0), strict=True)
    table = [
        value
        for first, count, shape in zip(firsts, lines, shapes, strict=False)
        for value in (*first, count, *shape[1:])
    ]
    sums = torch.empty(sum(lines), dtype=torch.float32, device=device)
    adafactor_step_line_sums_kernel(
        sum(programs), tables.owners(programs, device), tables.integers(table, device), column.addresses,
        unscale, clip, sums, ON=flags, SQUARE=square, ADJACENT=adjacent, **tile,
    )  # fmt: skip
    return sums
