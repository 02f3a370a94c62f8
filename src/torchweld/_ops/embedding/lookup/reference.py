"""Lookups in plain torch.

`layout.py` says where the tables lie. Ragged bags come feature by feature; other ids and the output come sample by
sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import require
from torchweld._core.precision import upcast
from torchweld._ops.embedding.lookup.layout import BASE, FEATURE, FIRST, PADDING, SIZE, TABLE, Plan


class Options(NamedTuple):
    bags: int
    mode: str  # "sum", "mean", "max", or "take", which returns each id's row, the padding row as well.
    padding: int  # The row that gets no gradient, or -1. A layout has its own.
    hashed: bool
    out_dtype: torch.dtype


class SavedIndices(NamedTuple):
    """What a lookup leaves for backward."""

    rows: Tensor  # For each id, or -1 if it adds nothing.
    sources: Tensor | None  # Each id's bag; None where each id has a row of the output to itself.
    counts: Tensor | None  # For a mean, the ids that count in each bag.
    winners: Tensor | None  # For a maximum, the id that gave each element.


def check_cpu_offsets(offsets: Tensor | None, count: int) -> None:
    if offsets is not None and offsets.is_cpu:
        rising = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] <= count)
        require(rising, "offsets must rise from 0 to at most the count of ids")


class Placed(NamedTuple):
    found: Tensor  # Each id's row, or -1 if it is in no bag.
    rows: Tensor  # The same, with -1 for padding too.
    bag: Tensor  # `sample * features + feature`.


def _check_ids(good: Tensor, ids: Tensor, lines: Tensor | None) -> None:
    if lines is not None and good.is_cpu and not torch.compiler.is_compiling() and not good.all():
        bad, line = int(ids[~good][0]), lines[~good][0].tolist()
        raise IndexError(f"id {bad} is outside its table: table {line[TABLE]} has {line[SIZE]} rows")
    require(good, "an id is outside its table", IndexError)


def place_ids(ids: Tensor, offsets: Tensor | None, layout: Tensor | None, total_rows: int, options: Options) -> Placed:
    """An id outside its table is reported."""
    item, features = torch.arange(len(ids), device=ids.device), 1 if layout is None else len(layout)
    if offsets is None:
        bag, used = item // max(len(ids) // max(options.bags, 1), 1), item >= 0
    else:
        check_cpu_offsets(offsets, len(ids))
        listed = torch.searchsorted(offsets.long().contiguous(), item, right=True) - 1
        used, samples = listed < options.bags, max(options.bags // features, 1)
        bag = (listed % samples * features + listed // samples).where(used, 0)
    lines = None if layout is None else layout[layout[:, FEATURE].argsort()][bag % features]
    first, size, padding, base = (
        (0, total_rows, options.padding, 0) if lines is None else (lines[:, n] for n in (FIRST, SIZE, PADDING, BASE))
    )
    local = ids.long() % size if options.hashed else ids.long()
    _check_ids((local >= 0) & (local < size) | ~used, ids, lines)
    found = (base + first + local).where(used, -1)
    return Placed(found, found.where(first + local != padding, -1), bag)


def lookup(
    weight: Tensor, ids: Tensor, offsets: Tensor | None, layout: Tensor | None, scales: Tensor | None, options: Options
) -> tuple[Tensor, SavedIndices]:
    single = options.mode == "take" or (offsets is None and len(ids) == options.bags)
    return _pool(weight, place_ids(ids, offsets, layout, len(weight), options), scales, options, single)


def mixed_lookup(
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    layout: Tensor,
    scales: Tensor | None,
    options: Options,
    plan: Plan,
) -> tuple[Tensor, SavedIndices]:
    found, rows, bag = place_ids(ids, offsets, layout, 0, options)
    batch, sample, line = (
        options.bags // len(layout),
        bag // len(layout),
        layout[:, FEATURE].argsort()[bag % len(layout)],
    )
    vectors: dict[int, Tensor] = {}
    sources, counts, first_row, first_line = torch.zeros_like(bag), [], 0, 0
    for weight, group in zip(weights, plan.groups, strict=True):
        members = len(group.features)
        own, own_bag = (line >= first_line) & (line < first_line + members), sample * members + line - first_line
        own_found, own_rows = ((some - first_row).where(own & (some >= 0), -1) for some in (found, rows))
        placed = Placed(own_found, own_rows, own_bag.where(own, 0))
        out, saved = _pool(weight, placed, scales, options._replace(bags=batch * members), False)
        vectors.update(zip(group.features, out.view(batch, members, group.width).unbind(1), strict=True))
        sources = (first_line * batch + own_bag).where(own, sources)
        counts += [] if saved.counts is None else [saved.counts]
        first_row, first_line = first_row + len(weight), first_line + members
    out = torch.cat([vectors[feature] for feature in range(len(layout))], 1)
    return out, SavedIndices(rows, sources, torch.cat(counts) if counts else None, None)


def _pool(
    weight: Tensor, placed: Placed, scales: Tensor | None, options: Options, single: bool
) -> tuple[Tensor, SavedIndices]:
    found, rows, bag = placed
    read = (found if options.mode == "take" else rows)[:, None] >= 0
    values = upcast(F.embedding(found.clamp(min=0), weight))
    values = (values if scales is None else values * scales[:, None]).where(read, 0.0)
    # One spare bag, for when there are ids and no bags.
    out, counts, winners = values.new_zeros(options.bags + 1, weight.shape[1]), None, None
    if options.mode == "max":
        index, item = bag[:, None].expand_as(values), torch.arange(len(bag), device=bag.device)[:, None]
        peaks = (out - torch.inf).scatter_reduce_(0, index, values.where(read, -torch.inf), "amax")
        tied = item.where(read & ((values == peaks[bag]) | values.isnan()), len(bag))
        winners = torch.full_like(out, len(bag), dtype=torch.int64).scatter_reduce_(0, index, tied, "amin")[:-1]
        out = peaks[:-1].where(winners < len(bag), 0.0)
    else:
        out = values if single else out.index_add_(0, bag, values)[:-1]
    if options.mode == "mean":
        counts = out.new_zeros(options.bags + 1).index_add_(0, bag, read[:, 0].to(out.dtype))[:-1]
        out = out / counts.clamp(min=1)[:, None]
    return out.to(options.out_dtype), SavedIndices(rows, None if single else bag, counts, winners)
