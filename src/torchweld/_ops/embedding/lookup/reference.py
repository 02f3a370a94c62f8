"""Lookups in plain torch.

Tables lie end to end in one weight, and `starts` gives each one's first row and the last one's end. Ragged bags come
table by table; other ids and the output come sample by sample.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import require
from torchweld._core.precision import upcast


class Options(NamedTuple):
    bags: int
    mode: str  # "sum", "mean", "max", or "take" for single ids, which returns the padding row as well.
    padding: int  # The row that gets no gradient, or -1.
    hashed: bool
    out_dtype: torch.dtype


class SavedIndices(NamedTuple):
    """What a lookup leaves for backward."""

    rows: Tensor  # For each id, or -1 if it adds nothing.
    sources: Tensor | None  # Each id's bag; None where every bag has one id.
    counts: Tensor | None  # For a mean, the ids that count in each bag.
    winners: Tensor | None  # For a maximum, the id that gave each element.


def check_cpu_offsets(offsets: Tensor | None, count: int) -> None:
    if offsets is not None and offsets.is_cpu:
        rising = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] <= count)
        require(rising, "offsets must rise from 0 to at most the count of ids")


def place_ids(
    ids: Tensor, offsets: Tensor | None, starts: Tensor | None, total_rows: int, options: Options
) -> tuple[Tensor, Tensor]:
    """Each id's row, or -1 if it is in no bag; and its bag. An id outside its table is reported."""
    item, tables = torch.arange(len(ids), device=ids.device), 1 if starts is None else len(starts) - 1
    if offsets is None:
        bag, used = item // max(len(ids) // max(options.bags, 1), 1), item >= 0
    else:
        check_cpu_offsets(offsets, len(ids))
        listed, samples = (
            torch.searchsorted(offsets.long().contiguous(), item, right=True) - 1,
            max(options.bags // tables, 1),
        )
        used = listed < options.bags
        bag = (listed % samples * tables + listed // samples).where(used, 0)
    first, size = (0, total_rows) if starts is None else (starts[bag % tables], starts.diff()[bag % tables])
    local = ids.long() % size if options.hashed else ids.long()
    require((local >= 0) & (local < size) | ~used, "an id is outside its table", IndexError)
    return (first + local).where(used, -1), bag


def lookup(
    weight: Tensor, ids: Tensor, offsets: Tensor | None, starts: Tensor | None, scales: Tensor | None, options: Options
) -> tuple[Tensor, SavedIndices]:
    found, bag = place_ids(ids, offsets, starts, len(weight), options)
    rows, single = found.where(found != options.padding, -1), offsets is None and len(ids) == options.bags
    read = (found if options.mode == "take" else rows)[:, None] >= 0
    values = upcast(F.embedding(found.clamp(min=0), weight))
    values = (values if scales is None else values * scales[:, None]).where(read, 0.0)
    # One spare bag, for when there are ids and no bags.
    out, counts, winners = values.new_zeros(options.bags + 1, weight.shape[1]), None, None
    if options.mode == "max":
        index, item = bag[:, None].expand_as(values), torch.arange(len(ids), device=ids.device)[:, None]
        peaks = (out - torch.inf).scatter_reduce_(0, index, values.where(read, -torch.inf), "amax")
        tied = item.where(read & ((values == peaks[bag]) | values.isnan()), len(ids))
        winners = torch.full_like(out, len(ids), dtype=torch.int64).scatter_reduce_(0, index, tied, "amin")[:-1]
        out = peaks[:-1].where(winners < len(ids), 0.0)
    else:
        out = values if single else out.index_add_(0, bag, values)[:-1]
    if options.mode == "mean":
        counts = out.new_zeros(options.bags + 1).index_add_(0, bag, read[:, 0].to(out.dtype))[:-1]
        out = out / counts.clamp(min=1)[:, None]
    return out.to(options.out_dtype), SavedIndices(rows, None if single else bag, counts, winners)
