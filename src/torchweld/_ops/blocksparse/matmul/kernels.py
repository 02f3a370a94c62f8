"""The two block-sparse products: dense times sparse, and dense times dense sampled at the stored blocks.

Dense operands are `(pointer, batch stride, row stride, feature stride)`, so features may come first or last in memory.
A convolution is the same product with a block for each tap, whose rows are read through a window.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import add_product, decode_counts, load, load_scalars, select
from torchweld._core.launch import Kernel, cdiv, dense, encode_counts, multiprocessors
from torchweld._core.precision import dot_precision
from torchweld._ops.blocksparse.matmul import plan, tiling, window
from torchweld._ops.blocksparse.matmul.layout import BlockLayout, find_layout


@triton.jit
def _within(row: tl.tensor, rows: tl.tensor, adjacent_rows: tl.tensor) -> tl.tensor:
    # Where rows are adjacent in memory, their count comes again in a form that Triton knows the alignment of.
    if adjacent_rows is None:
        inside = row < rows
    else:
        inside = row < adjacent_rows
    return inside


@triton.jit
def _write(
    total: tl.tensor,
    out: tl.tuple,
    bias: tl.tensor,
    block_rows: tl.tensor,
    place: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    batch, row, live = place
    lane = tl.arange(0, total.shape[1])[None, :]
    block_row = select(load_scalars(block_rows, total.shape[1] // BLOCK), lane // BLOCK, 0, 1)
    feature = block_row.to(tl.int64) * BLOCK + lane % BLOCK
    if bias is not None:
        total += load(bias + feature, block_row >= 0)
    tl.store(out[0] + batch * out[1] + row * out[2] + feature * out[3], total, mask=live & (block_row >= 0))


def _name(BACKWARD: bool, WINDOW: object, stage: str = "") -> str:
    return (
        f"block_sparse_{'matmul' if WINDOW is None else 'conv'}_{'backward' if BACKWARD else 'forward'}{stage}_kernel"
    )


@Kernel.named(lambda BACKWARD, WINDOW: _name(BACKWARD, WINDOW))
def block_product_kernel(
    pieces: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    extents: tl.tensor,
    adjacent_rows: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    slots: tl.int64,
    weight_stride: tl.int64,
    BACKWARD: tl.constexpr,
    WINDOW: tl.constexpr,
    INVERSE: tl.constexpr,
    TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Dense times sparse on tensor cores. A program sums one piece of a block row, and reads only its stored blocks.

    Pieces change fastest between programs, so those that run together share their rows of the input in L2.
    """
    depth: tl.constexpr = (STEP + BLOCK - 1) // BLOCK
    parts: tl.constexpr = (BLOCK + STEP - 1) // STEP
    piece = pieces + tl.program_id(0) % count.to(tl.int32) * (3 + GROUP)
    tile, tiles = tl.program_id(0) // count.to(tl.int32), tl.cdiv(rows, ROWS).to(tl.int32)
    batch = (tile // tiles).to(tl.int64)
    row = (tile % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = _within(row, rows, adjacent_rows)
    if extents is not None:
        sizes = decode_counts(extents)
        places = window.coordinates(row, sizes)
    across, down, lane = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None], tl.arange(0, GROUP * BLOCK)[None, :]
    weight += batch * weight_stride * (BLOCK * BLOCK)
    first = tl.load(piece)
    entries += first * (1 + GROUP)
    entry = load_scalars(entries, depth * (1 + GROUP))
    total = tl.zeros((ROWS, GROUP * BLOCK), tl.float32)
    for step in range((tl.load(piece + 1) - first) // depth * (parts * TAPS)):
        tap, start = step // parts % TAPS, step % parts * STEP
        column, block = select(entry, across // BLOCK, 0, 1 + GROUP), select(entry, down // BLOCK, 1, 1 + GROUP)
        if GROUP == 2:
            block = tl.where(lane < BLOCK, block, select(entry, down // BLOCK, 2, 3))
        entry = load_scalars(entries + (step + 1) // (parts * TAPS) * (depth * (1 + GROUP)), depth * (1 + GROUP))
        read, inside = row, live
        if extents is not None:
            read, inside = window.source(places, tap, sizes, WINDOW, INVERSE)
            inside &= live
        if depth > 1:
            inside &= column >= 0
        feature = (column * BLOCK + start + across % BLOCK).to(tl.int64)
        x = tl.load(input[0] + batch * input[1] + read * input[2] + feature * input[3], mask=inside, other=0.0)
        if TRANSPOSED:
            element = (start + down % BLOCK) * BLOCK + lane % BLOCK
        else:
            element = lane % BLOCK * BLOCK + start + down % BLOCK
        w = tl.load(weight + (block.to(tl.int64) * TAPS + tap) * (BLOCK * BLOCK) + element, mask=block >= 0, other=0.0)
        total = add_product(total, x, w, PRECISION)
    if partials is None:
        _write(total, out, bias, piece + 3, (batch, row, live), BLOCK)
    else:
        slot = tl.load(piece + 2)
        if slot < 0:
            _write(total, out, bias, piece + 3, (batch, row, live), BLOCK)
        else:
            tl.store(partials + ((batch * slots + slot) * rows + row) * (GROUP * BLOCK) + lane, total, mask=live)


@Kernel.named(lambda BACKWARD, WINDOW: _name(BACKWARD, WINDOW, "_join"))
def join_pieces_kernel(
    joins: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    slots: tl.int64,
    BACKWARD: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Adds up the pieces of block rows that were cut to balance the load. The order is fixed, with no atomics."""
    join, tile, tiles = joins + tl.program_id(0) % count * (2 + GROUP), tl.program_id(0) // count, tl.cdiv(rows, ROWS)
    batch, row = (tile // tiles).to(tl.int64), (tile % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, GROUP * BLOCK)[None, :]
    total = tl.zeros((ROWS, GROUP * BLOCK), tl.float32)
    for slot in range(tl.load(join), tl.load(join + 1)):
        total += load(partials + ((batch * slots + slot) * rows + row) * (GROUP * BLOCK) + lane, row < rows)
    _write(total, out, bias, join + 2, (batch, row, row < rows), BLOCK)


@Kernel.named(lambda BACKWARD, WINDOW: _name(BACKWARD, WINDOW, "_weight" if BACKWARD else "_scores"))
def block_sample_kernel(
    out: tl.tensor,
    bundles: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    extents: tl.tensor,
    adjacent_rows: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    splits: tl.int64,
    blocks: tl.int64,
    BACKWARD: tl.constexpr,
    WINDOW: tl.constexpr,
    INVERSE: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`leftᵀ @ right` at a bundle of blocks, which share `left`. It is summed transposed, to make the tile tall."""
    tap, bundle = tl.program_id(0) % TAPS, bundles + tl.program_id(0) // TAPS % count * (2 + DEPTH)
    copy = (tl.program_id(0) // TAPS // count).to(tl.int64)
    batch, share = copy // splits, tl.cdiv(tl.cdiv(rows, ROWS), splits)
    down, lane = tl.arange(0, DEPTH * BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    column = tl.load(bundle + 2 + down // BLOCK)
    lefts = left[0] + batch * left[1] + (tl.load(bundle) * BLOCK + lane).to(tl.int64) * left[3]
    rights = right[0] + batch * right[1] + (column * BLOCK + down % BLOCK).to(tl.int64) * right[3]
    if extents is not None:
        sizes = decode_counts(extents)
    total = tl.zeros((DEPTH * BLOCK, BLOCK), tl.float32)
    first = copy % splits * share
    for step in range(tl.minimum(share, tl.cdiv(rows, ROWS) - first).to(tl.int32)):
        row = (first + step) * ROWS + tl.arange(0, ROWS)
        live = _within(row, rows, adjacent_rows)
        read, inside = row, live
        if extents is not None:
            read, inside = window.source(window.coordinates(row, sizes), tap, sizes, WINDOW, INVERSE)
            inside &= live
        gathered = tl.load(rights + read[None, :] * right[2], mask=inside[None, :] & (column >= 0), other=0.0)
        shared = tl.load(lefts + row[:, None] * left[2], mask=live[:, None], other=0.0)
        total = add_product(total, gathered, shared, PRECISION)
    block = copy * blocks + tl.load(bundle + 1) + down // BLOCK
    tl.store(out + (block * TAPS + tap) * (BLOCK * BLOCK) + lane * BLOCK + down % BLOCK, total, mask=column >= 0)


def _strided(tensor: Tensor, features_first: bool) -> tuple[Tensor, int, int, int]:
    """Of `[batch, ..., features]` or `[batch, features, rows]`. It is copied unless its last axis is adjacent."""
    if tensor.dim() > 3:
        tensor = tensor.flatten(1, -2)
    if tensor.stride(2) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    batch_stride, stride = tensor.stride(0) if len(tensor) > 1 else 0, tensor.stride(1)
    return (tensor, batch_stride, 1, stride) if features_first else (tensor, batch_stride, stride, 1)


def _geometry(written: Tensor, read: Tensor, spec: str, inverse: bool) -> tuple[Any, dict[str, Any]]:
    """The kernels' `extents` and constants, for `[1, samples, *positions, features]` and a window's text."""
    if not spec:
        return None, {"WINDOW": None, "INVERSE": False, "TAPS": 1}
    axes = [tuple(map(int, axis.split(","))) for axis in reversed(spec.split())]
    sizes = [tensor.shape[-2 - axis] for axis in range(len(axes)) for tensor in (written, read)]
    return encode_counts(*sizes), {"WINDOW": sum(axes, ()), "INVERSE": inverse, "TAPS": math.prod(a[0] for a in axes)}


def multiplier(
    out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: BlockLayout,
    transposed: bool,
    features_first: bool,
    backward: bool,
) -> Callable[..., None]:
    """Plans the product into `out`, and returns what launches it on an input from `_strided`."""
    device, block, written = out.device, weight.shape[-1], _strided(out, features_first)
    rows, processors = written[0].shape[2 if features_first else 1], multiprocessors(device)
    tile = tiling.product(block, out.itemsize, rows, len(out) * layout.grid[transposed], processors)
    tiles, options = len(out) * cdiv(rows, tile.rows), (device, transposed, tile.group, cdiv(tile.step, block))
    strips = layout._derive(plan.strips, *options)
    most = tiling.longest_piece(block, len(strips.entries), len(strips.rows), tiles, processors)
    pieces, joins, slots = layout._derive(plan.pieces, *options, min(most, strips.longest))
    partials = out.new_empty(len(out), slots, rows, tile.group * block, dtype=torch.float32) if slots else None
    weight, bias, count, cut = weight.contiguous(), dense(bias), len(pieces), len(joins)
    constants = {
        "BACKWARD": backward, "TRANSPOSED": transposed, "PRECISION": dot_precision(), "BLOCK": block,
        "ROWS": tile.rows, "GROUP": tile.group, "STEP": tile.step, "num_warps": tile.warps, "num_stages": tile.stages,
    }  # fmt: skip

    def launch(input: Tensor, spec: str = "", inverse: bool = False) -> None:
        extents, geometry = _geometry(out, input, spec, inverse)
        block_product_kernel(
            tiles * count, pieces, strips.entries, written, partials, _strided(input, features_first), weight, bias,
            extents, rows if features_first else None, rows, count, slots, layout.blocks, **geometry, **constants,
        )  # fmt: skip
        if slots:
            join_pieces_kernel(
                len(out) * cdiv(rows, 16) * cut, joins, written, partials, bias, rows, cut, slots,
                BACKWARD=backward, WINDOW=geometry["WINDOW"], BLOCK=block, ROWS=16, GROUP=tile.group,
            )  # fmt: skip

    return launch


def block_product(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    key: str,
    transposed: bool,
    features_first: bool,
    spec: str,
    inverse: bool,
    backward: bool,
    *_sizes: int,
) -> None:
    if out.numel():
        multiplier(out, weight, bias, find_layout(key), transposed, features_first, backward)(input, spec, inverse)


def block_sample(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    key: str,
    features_first: bool,
    spec: str,
    inverse: bool,
    backward: bool,
    *_allocation: Any,
) -> None:
    if out.numel() == 0:
        return
    layout, block = find_layout(key), out.shape[-1]
    tile, (extents, geometry) = tiling.sample(block, left.itemsize), _geometry(left, right, spec, inverse)
    bundles = layout._derive(plan.bundles, out.device, tile.depth)
    lefts, programs = _strided(left, features_first), len(bundles) * geometry["TAPS"]
    rows = lefts[0].shape[2 if features_first else 1]
    splits = tiling.splits(programs, multiprocessors(out.device)) if len(out) == 1 else 1
    target = out if splits == 1 else out.new_empty(splits, *out.shape[1:], dtype=torch.float32)
    block_sample_kernel(
        programs * len(target), target, bundles, lefts, _strided(right, features_first), extents,
        rows if features_first else None, rows, len(bundles), splits, layout.blocks, **geometry,
        BACKWARD=backward, PRECISION=dot_precision(), BLOCK=block, ROWS=tile.rows, DEPTH=tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        out.copy_(target.sum(0))
