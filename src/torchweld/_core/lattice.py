"""Checks and packing for a transducer's lattices, which have a cell for each frame and each count of labels."""

import torch
from torch import Tensor

from torchweld._core.checks import require


def within(values: Tensor, low: int, high: int, message: str) -> Tensor:
    """As int64, and clamped so that no kernel strays before the assert stops it."""
    clamped = values.clamp(low, high).long()
    require(clamped == values, message)
    return clamped


def packed_cells(rows: int, frames: Tensor, columns: Tensor, length: int, width: int) -> Tensor:
    """Each packed row's place in the padded `[batch, length, width]` lattices; -1 for rows after the last sample."""
    sizes = frames * columns
    ends, row = sizes.cumsum(0), torch.arange(rows, device=frames.device)
    require(ends <= rows, "there must be a packed row for each pair of a frame and a count of labels")
    if ends.shape[0] == 0:
        return torch.full_like(row, -1)
    sample = torch.searchsorted(ends, row, right=True).clamp(max=ends.shape[0] - 1)
    place, columns = row - (ends - sizes)[sample], columns[sample]
    return torch.where(row < ends[-1], (sample * length + place // columns) * width + place % columns, -1)
