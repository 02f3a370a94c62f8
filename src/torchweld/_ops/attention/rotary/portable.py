"""Rotary embedding for tracers, TorchScript and exporters, and the tables that the kernels take too."""

import torch
from torch import Tensor

from torchweld._core.portable import halves, recordable, sequence_of_tokens
from torchweld._core.precision import upcast
from torchweld._ops.attention.rotary import reference


def tables(positions: Tensor, dim: int, base: float, interleaved: bool) -> tuple[Tensor, Tensor]:
    speeds = base ** (torch.arange(0, dim, 2, device=positions.device, dtype=torch.float32) / -dim)
    speeds = speeds.repeat_interleave(2) if interleaved else speeds.repeat(2)
    angles = positions[..., None, None] * speeds
    return angles.cos(), angles.sin()


def image_table(by_row: Tensor, by_column: Tensor, height: int, width: int) -> Tensor:
    """`[height, width, 1, 2, size / 2]`."""
    parts = [by_row[:height, None].expand(-1, width, -1), by_column[None, :width].expand(height, -1, -1)]
    return torch.stack(parts, 2).unsqueeze(2)


def _by_token(table: Tensor, positions: Tensor, dims: int) -> Tensor:
    table = table.index_select(0, positions)
    for _ in range(dims - table.dim()):
        table = table.unsqueeze(1)
    return table


def rotary(
    input: Tensor, cos: Tensor, sin: Tensor | None = None, interleaved: bool = False, cu_seqlens: Tensor | None = None
) -> Tensor:
    if sin is None:
        cos, sin = upcast(cos).cos(), upcast(cos).sin()
    if cu_seqlens is not None:
        sequence, place = sequence_of_tokens(cu_seqlens, input)
        positions = place.masked_fill(sequence == cu_seqlens.size(0) - 1, 0)
        cos, sin = _by_token(cos, positions, input.dim()), _by_token(sin, positions, input.dim())
    return reference.rotary(input, cos, sin, interleaved)


def rotary_2d(
    input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor, interleaved: bool = False
) -> Tensor:
    parts, height, width = torch.stack(halves(input), 4), input.size(1), input.size(2)
    cos, sin = image_table(cos_h, cos_w, height, width), image_table(sin_h, sin_w, height, width)
    return reference.rotary(parts, cos, sin, interleaved).flatten(4)


@recordable
def rotary_embedding(
    input: Tensor, positions: Tensor | None, cu_seqlens: Tensor | None, dim: int, base: float, interleaved: bool
) -> Tensor:
    if input.dim() < 3:
        raise ValueError("input must be [..., length, heads, size]")
    if positions is None:
        positions = torch.arange(input.size(-3), device=input.device)
    cos, sin = tables(positions, dim, base, interleaved)
    return rotary(input, cos, sin, interleaved, cu_seqlens)
