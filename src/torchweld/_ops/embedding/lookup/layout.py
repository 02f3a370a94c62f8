"""Where each feature's table lies, and where its vectors go.

Tables of one width lie end to end in one weight, and form a group. Rows are numbered through all groups in turn, and so
are bags: a group's come sample by sample. Kernels read a table with one line for each feature, again group by group.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A line has the table's first row in its weight, its rows, its padding row or -1, and the number that names it in an
# error; then the feature, its group's first row, and its first column in the output, in units of `column_unit`.
FIRST, SIZE, PADDING, TABLE, FEATURE, BASE, COLUMN = range(7)


class Group(NamedTuple):
    name: str  # Of its weight.
    width: int
    tables: tuple[int, ...]
    sizes: tuple[int, ...]
    features: tuple[int, ...]


class Plan(NamedTuple):
    """Sizes, widths and padding rows are by table."""

    sizes: tuple[int, ...]
    widths: tuple[int, ...]
    paddings: tuple[int | None, ...]
    feature_tables: tuple[int, ...]
    feature_widths: tuple[int, ...]
    groups: tuple[Group, ...]


def one_or_each(value: Any) -> Any:
    """An int or None, or a tuple of those."""
    if value is None:
        return None
    return (
        tuple(map(one_or_each, value)) if getattr(value, "ndim", hasattr(value, "__len__")) else operator.index(value)
    )


def _for_each_table(name: str, value: Any, tables: int) -> tuple[Any, ...]:
    if isinstance(value, tuple) and len(value) != tables:
        raise ValueError(f"{name} must be one number, or one for each of the {tables} tables, got {list(value)}")
    return value if isinstance(value, tuple) else (value,) * tables


def plan_of(sizes: tuple[int, ...], embedding_dim: Any, feature_tables: Sequence[int] | None, padding_idx: Any) -> Plan:
    """Checks the arguments of `EmbeddingTables`."""
    tables = range(len(sizes))
    widths = _for_each_table("embedding_dim", embedding_dim, len(sizes))
    if min(sizes, default=0) < 1 or min(widths) < 1:
        raise ValueError(f"there must be tables, with rows and a width, got {sizes} x {embedding_dim}")
    owners = tuple(tables if feature_tables is None else map(operator.index, feature_tables))
    if set(owners) != set(tables):
        raise ValueError(f"feature_tables must name each of the tables 0 to {tables[-1]}, and no other, got {owners}")
    paddings = []
    for table, row in enumerate(_for_each_table("padding_idx", padding_idx, len(sizes))):
        if row is not None and not -sizes[table] <= row < sizes[table]:
            raise ValueError(f"padding_idx must be one of the {sizes[table]} rows of table {table}, got {row}")
        paddings.append(None if row is None else row % sizes[table])
    groups = []
    for width in sorted(set(widths)):
        held = tuple(table for table in tables if widths[table] == width)
        features = tuple(feature for feature, table in enumerate(owners) if widths[table] == width)
        name = "weight" if len(held) == len(sizes) else f"weight_{width}"
        groups.append(Group(name, width, held, tuple(sizes[table] for table in held), features))
    return Plan(sizes, widths, tuple(paddings), owners, tuple(widths[table] for table in owners), tuple(groups))


def column_unit(widths: Sequence[int]) -> int:
    """What every feature's first column is a multiple of, which a kernel must know to write wide."""
    return math.gcd(*widths, 16)


def layout_of(plan: Plan, table_numbers: Sequence[int], device: torch.device) -> Tensor:
    lines, base, unit = [], 0, column_unit(plan.widths)
    columns = [0, *itertools.accumulate(plan.feature_widths)]
    for group in plan.groups:
        firsts = dict(zip(group.tables, itertools.accumulate(group.sizes, initial=0), strict=False))
        for feature in group.features:
            table = plan.feature_tables[feature]
            first, padding = firsts[table], plan.paddings[table]
            place = first, plan.sizes[table], -1 if padding is None else first + padding, table_numbers[table]
            lines.append([*place, feature, base, columns[feature] // unit])
        base += sum(group.sizes)
    return torch.tensor(lines, device=device)


def layout_from_starts(starts: Tensor) -> Tensor:
    """For tables of one width, from each one's first row and the last one's end."""
    first, table = starts[:-1].long(), torch.arange(len(starts) - 1, device=starts.device)
    zero = torch.zeros_like(table)
    return torch.stack([first, starts[1:] - first, zero - 1, table, table, zero, zero], 1)
