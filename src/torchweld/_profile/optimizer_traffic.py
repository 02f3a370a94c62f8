"""The bytes that the optimizers' kernels move. Their arguments are tables of addresses, which tell a trace nothing."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rule import Flags, Rule, Sweep, record_type

# From a launcher's arguments: a name, and a function that holds no tensor and counts the bytes after the recording.
Describe = Callable[..., tuple[str, Callable[[], int]]]


def launchers() -> list[tuple[Any, str, Describe]]:
    from torchweld._engine import kernels, line_kernels, row_kernels

    lines = [(line_kernels, name, _line_sums) for name in ("line_sums", "factor_sums")]
    return [(kernels, "run", _sweep), *lines, (row_kernels, "run", _rows)]


def _size(column: Any) -> int:
    return 0 if column is None else sum(column.sizes) * column.addresses.itemsize


@functools.cache
def _uses(rule: Rule, flags: Flags, names: tuple[str, ...], states: int, scalars: int) -> tuple[list[bool], int]:
    """Which of the target, the gradient and the state a rule reads, and how much state it writes."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        inputs = [torch.ones((), requires_grad=True) for _ in range(2 + states)]
        t, h = torch.ones(scalars).unbind(), record_type(names)(*torch.ones(len(names)))
        result, new_state = rule(inputs[0], inputs[1], tuple(inputs[2:]), t, h, flags)
        total = sum(
            [*(result if isinstance(result, tuple) else [result]), *new_state], torch.ones((), requires_grad=True)
        )
        return [grad is not None for grad in torch.autograd.grad(total, inputs, allow_unused=True)], len(new_state)


def _sweep(sweep: Sweep) -> tuple[str, Callable[[], int]]:
    target = _size(sweep.target) + _size(sweep.low_bits)
    # A rule with no gradient of its own is given the target again.
    grad, mask = 0 if sweep.grad is sweep.target else _size(sweep.grad), _size(sweep.mask)
    state = [_size(column) + _size(scales) for column, scales in itertools.zip_longest(sweep.state, sweep.scales)]
    scalars = len(sweep.scalars) + (0 if sweep.sums is None else sweep.sums.shape[1])
    question, updates = (sweep.rule, sweep.flags, sweep.names, len(state) + len(sweep.spread), scalars), not sweep.terms

    def traffic() -> int:
        (reads_target, reads_grad, *reads_state), written = _uses(*question)
        read = target * (reads_target or (reads_grad and not grad)) + grad * reads_grad + mask
        read += sum(size for size, is_read in zip(state, reads_state, strict=False) if is_read)
        return read + sum(state[:written]) + target * updates

    return sweep.rule.__name__.lstrip("_"), traffic


def _line_sums(column: Any, *_: Any) -> tuple[str, Callable[[], int]]:
    size = _size(column)
    return "line_sums", lambda: size


def _rows(gradient: RowGradient, update: RowUpdate) -> tuple[str, Callable[[], int]]:
    """As if no row were named twice."""
    tables = update.target, *update.state
    touched = sum(table.nbytes // max(len(table), 1) * min(len(gradient.rows), len(table)) for table in tables)
    size = gradient.rows.nbytes + gradient.values.nbytes + 2 * touched
    return "update_rows", lambda: size
