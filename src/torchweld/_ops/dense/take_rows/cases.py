"""The case of taking rows."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.dense.take_rows.api import take_rows


def _inputs(make: Maker, rows: int, width: int) -> Inputs:
    return {"source": make(rows, width)}


def _every_other(source: Tensor) -> tuple[Tensor, Tensor]:
    """An index that reverses the rows and leaves out every other one, and its inverse."""
    places = torch.arange(source.shape[0], device=source.device)
    return places.flip(0).where(places % 2 == 0, -1), places.flip(0).where(places.flip(0) % 2 == 0, -1)


def _ours(source: Tensor) -> Tensor:
    return take_rows(source, *_every_other(source))


def _plain(drop: Drop, source: Tensor) -> Tensor:
    return source.flip(0).where(_every_other(source)[0][:, None] >= 0, 0.0)


CASES = [Case("take_rows", _inputs, _ours, _plain, [(70, 256), (5, 333), (3, 1)])]
