"""Lookups for tracers, TorchScript and exporters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import optional_like, recordable, with_dtype


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    return with_dtype(out, out_dtype)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out = F.embedding_bag(
        input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse,
        optional_like(per_sample_weights, weight), include_last_offset, padding_idx,
    )  # fmt: skip
    return with_dtype(out, out_dtype)


def _rows(ids: Tensor, lines: Tensor, total_rows: int, hashed: bool) -> tuple[Tensor, Tensor]:
    """Each id's row, and whether that is no padding. One outside its table gets a row that torch refuses.

    A table of no rows stands for one that is in another weight.
    """
    first, size = lines.select(-1, 0), lines.select(-1, 1)
    ids = ids % size.clamp(min=1) if hashed else ids
    rows = (first + ids).masked_fill((ids < 0) | (ids >= size), total_rows).masked_fill(size == 0, 0)
    return rows, rows != lines.select(-1, 2)


def _take(rows: Tensor, learns: Tensor, weight: Tensor, sparse: bool) -> Tensor:
    values = F.embedding(rows, weight, sparse=sparse)
    return torch.where(learns.unsqueeze(-1), values, values.detach())


@recordable
def look_up_tables(
    input: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    weight: Tensor,
    layout: Tensor,
    mode: str,
    sparse: bool,
    hashed: bool,
    side_by_side: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`EmbeddingTables.forward` for one width."""
    if input.dim() not in (1, 2, 3):
        raise ValueError("input must be [batch, tables], [batch, tables, length], or a vector with offsets")
    ids, layout, features = input.long(), layout.to(input.device), layout.size(0)
    dtype = weight.dtype if out_dtype is None else out_dtype
    if offsets is None:
        rows, learns = _rows(ids if ids.dim() == 3 else ids.unsqueeze(2), layout.unsqueeze(1), weight.size(0), hashed)
        out = _take(rows, learns, weight, sparse)
        if mode != "none":
            out = out if scales is None else out * scales.reshape_as(rows).unsqueeze(3)
            out = out.masked_fill(~learns.unsqueeze(3), 0.0).sum(2)
            out = out if mode == "sum" else out / learns.long().sum(2, keepdim=True).clamp(min=1)
        elif ids.dim() == 2:
            out = out.squeeze(2)
        elif side_by_side:
            out = out.transpose(1, 2)
    else:
        offsets, item = offsets.long(), torch.arange(ids.size(0), device=input.device)
        feature = torch.arange(features, device=input.device)
        feature = (item.unsqueeze(1) >= offsets[feature * ((offsets.size(0) - 1) // features)]).long().sum(1) - 1
        rows, learns = _rows(ids, layout[feature], weight.size(0), hashed)
        rows = rows.masked_fill(item >= offsets[-1], 0)
        if mode == "none":
            return _take(rows, learns, weight, sparse).masked_fill((item >= offsets[-1]).unsqueeze(1), 0.0).to(dtype)
        factors = learns.to(weight.dtype) if scales is None else scales * learns.to(scales.dtype)
        # The ids after the last bag form one more, which is dropped.
        out = embedding_bag(rows, weight, offsets, mode="sum", sparse=sparse, per_sample_weights=factors)[:-1]
        if mode == "mean":
            before = F.pad(learns.long().cumsum(0), [1, 0])[offsets]
            out = out / (before[1:] - before[:-1]).clamp(min=1).unsqueeze(1)
        out = out.reshape(features, -1, weight.size(1)).transpose(0, 1).contiguous()
    return (out.flatten(-2) if side_by_side else out).to(dtype)
