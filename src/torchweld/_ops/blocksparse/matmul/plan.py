"""The tables from which the kernels read a layout, made on the host once for each layout and tiling.

A strip is one row of blocks, or two that share their reads of the input. Its entries are the block columns that it
reads. A program sums one piece of a strip: the whole of it, unless that would keep the rest of the GPU waiting.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchweld._ops.blocksparse.matmul.layout import BlockLayout

_PAIRING_WINDOW = 512  # Rows look for a partner among this many, which bounds the time that planning takes.


class Strips(NamedTuple):
    entries: Tensor  # [entries, 1 + group]: a block column, and its block in each row of the strip. -1 for none.
    bounds: np.ndarray  # Where each strip's entries start, and where the last end.
    rows: np.ndarray  # [strips, group]
    longest: int


class Pieces(NamedTuple):
    table: Tensor  # [pieces, 3 + group]: first and end entry, the slot of its partial sum or -1, and the rows.
    joins: Tensor  # [cut strips, 2 + group]: first and end slot, and the rows.
    slots: int


def _table(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int32, order="C")).to(device)


def _bounds(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


def _pairs(row: np.ndarray, column: np.ndarray, height: int) -> np.ndarray:
    """The longest row that is still free takes the one with which it shares most columns."""
    pairs = []
    for start in range(0, height, _PAIRING_WINDOW):
        size, inside = min(_PAIRING_WINDOW, height - start), (row >= start) & (row < start + _PAIRING_WINDOW)
        used, place = np.unique(column[inside], return_inverse=True)
        flags = np.zeros((size, len(used)), np.float32)
        flags[row[inside] - start, place] = 1
        shared, free = flags @ flags.T, np.ones(size, bool)
        for one in np.argsort(-shared.diagonal(), kind="stable"):
            if free[one]:
                free[one] = False
                other = np.where(free, shared[one], -1).argmax()
                pairs.append((start + one, start + other if free[other] else -1))
                free[other] = False
    return np.array(pairs)


def strips(layout: BlockLayout, device: torch.device, transposed: bool, group: int, depth: int) -> Strips:
    """Each strip is padded to a multiple of `depth` entries, which a kernel takes in one step."""
    order = -1 if transposed else 1
    (row, column), (height, width) = layout.coordinates().numpy()[::order], layout.grid[::order]
    rows = _pairs(row, column, height) if group == 2 else np.arange(height)[:, None]
    seat = np.empty(height + 1, np.int64)  # The spare place takes the -1 of a row with no partner.
    seat[rows.flatten()] = np.arange(rows.size)
    cells, cell_of_block = np.unique(seat[row] // group * width + column, return_inverse=True)
    strip = cells // width
    counts = np.bincount(strip, minlength=len(rows))
    bounds = _bounds(counts + -counts % depth)
    place = bounds[strip] + np.arange(len(cells)) - _bounds(counts)[strip]
    entries = np.full((bounds[-1] + depth, 1 + group), -1)  # Kernels read one step ahead.
    entries[place, 0] = cells % width
    entries[place[cell_of_block], 1 + seat[row] % group] = np.arange(layout.blocks)
    return Strips(_table(entries, device), bounds, rows, int(np.diff(bounds).max()))


def pieces(layout: BlockLayout, device: torch.device, transposed: bool, group: int, depth: int, most: int) -> Pieces:
    """Cuts strips into even pieces of at most `most` entries. The longest come first, so that none starts late."""
    _, bounds, rows, _ = layout._derive(strips, device, transposed, group, depth)
    steps = np.diff(bounds) // depth
    cuts = np.maximum(-(-steps // max(most // depth, 1)), 1)
    strip = np.repeat(np.arange(len(rows)), cuts)
    part, is_cut = np.arange(len(strip)) - _bounds(cuts)[strip], cuts[strip] > 1
    first, end = (bounds[strip] + steps[strip] * at // cuts[strip] * depth for at in (part, part + 1))
    table = np.column_stack([first, end, np.where(is_cut, is_cut.cumsum() - 1, -1), rows[strip]])
    slots = _bounds(cuts[cuts > 1])
    joins = np.column_stack([slots[:-1], slots[1:], rows[cuts > 1]])
    return Pieces(_table(table[np.argsort(first - end, kind="stable")], device), _table(joins, device), int(slots[-1]))


def bundles(layout: BlockLayout, device: torch.device, depth: int) -> Tensor:
    """`[bundles, 2 + depth]`: a block row, the first of up to `depth` adjacent blocks, and their columns or -1."""
    row, column = layout.coordinates().numpy()
    place = (np.arange(layout.blocks) - np.searchsorted(row, row)) % depth
    first = np.flatnonzero(place == 0)
    table = np.column_stack([row[first], first, np.full((len(first), depth), -1)])
    table[(place == 0).cumsum() - 1, 2 + place] = column
    return _table(table, device)


def row_bounds(layout: BlockLayout, device: torch.device) -> Tensor:
    """Where each block row's blocks start, and where the last end."""
    return _table(np.searchsorted(layout.coordinates().numpy()[0], np.arange(layout.grid[0] + 1)), device)
