"""Runs a rule on the rows of a table that a gradient names, after summing the entries that name the same row.

The rule is as in `rule.py`. Its `t` is the step count and the mean of the row's squared gradient, so for a
rowwise rule the engine adds L2 decay to the gradient first.
"""

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES, use_kernels
from torchweld._core.precision import compute_dtype, upcast
from torchweld._engine.reference import round_to
from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rule import record_type


def _run_reference(gradient: RowGradient, update: RowUpdate) -> None:
    if update.skip is not None and update.skip != 0:
        return
    target, flags, counted = update.target, update.flags, gradient.rows >= 0
    rows, owners = gradient.rows[counted].long().unique(return_inverse=True)
    g = target.new_zeros(len(rows), target.shape[1], dtype=compute_dtype(target.dtype))
    g.index_add_(0, owners, gradient.entries()[counted].to(g.dtype))
    g *= (1 if update.unscale is None else update.unscale) * (-1 if flags.maximize else 1)
    parts = [part[:, None] if flags.rowwise else part for part in update.state]
    h = record_type(update.names)(*(() if update.numbers is None else update.numbers))
    if flags.rowwise and flags.decay == "l2":
        g += h.weight_decay * upcast(target[rows])
    t = None if update.step is None else update.step.to(g.dtype), g.square().mean(1, keepdim=True)
    result, new_state = update.rule(upcast(target[rows]), g, tuple(upcast(part[rows]) for part in parts), t, h, flags)
    seed = update.step.long() if update.step is not None and flags.precision == "stochastic" else None
    target[rows] = round_to(result, target.dtype, seed, 0)
    for part, values in zip(parts, new_state, strict=True):
        part[rows] = values.to(part.dtype)


def update_rows(gradient: RowGradient, update: RowUpdate) -> None:
    """The rows must lie inside the target."""
    tables = update.target, *update.state
    if use_kernels(update.target) and gradient.values.dtype in KERNEL_DTYPES and all(map(Tensor.is_contiguous, tables)):
        from torchweld._engine.row_kernels import run

        run(gradient, update)
    else:
        _run_reference(gradient.unsorted(), update)
    torch.autograd.graph.increment_version(update.target)
