"""2:4 masks and their scores in plain torch."""

import functools
import itertools

import torch
from torch import Tensor

from torchweld._core.precision import upcast


@functools.cache
def patterns(rows: int) -> tuple[int, ...]:
    """As bits, every way to keep 2 of each row's 4 columns. Of 4 rows, each column keeps 2 as well."""
    lines = [bits for bits in range(16) if bits.bit_count() == 2]
    return tuple(
        sum(line << 4 * row for row, line in enumerate(block))
        for block in itertools.product(lines, repeat=rows)
        if rows == 1 or all(sum(line >> column & 1 for line in block) == 2 for column in range(4))
    )


def best_patterns(blocks: Tensor) -> Tensor:
    """For each row of 4 or 16 values, the pattern that drops the least magnitude."""
    size, device = blocks.shape[1], blocks.device
    kept = torch.tensor(patterns(size // 4), device=device)[:, None] >> torch.arange(size, device=device) & 1 != 0
    magnitudes = upcast(blocks).abs().double().nan_to_num(1e300, 1e300)
    return kept[torch.cat([(part @ (~kept).double().t()).argmin(1) for part in magnitudes.split(2**16)])]


def kept_sums(columns: Tensor, quads: Tensor) -> Tensor:
    """For each four of the `[columns, rows]` magnitudes, the sum over the rows of the largest two."""
    sums = []
    for part in quads.split(max(2**15 // max(columns.shape[1], 1), 1)):
        a, b, c, d = (columns.index_select(0, index) for index in part.unbind(1))
        across = torch.maximum(a, b).add_(torch.maximum(c, d))
        sums.append(across.clamp_(min=a.add_(b)).clamp_(min=c.add_(d)).sum(1))
    return torch.cat(sums)
