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


def _rows(ids: Tensor, table: Tensor, starts: Tensor, hashed: bool) -> Tensor:
    """An id outside its table becomes a row outside the weight, which torch refuses."""
    first, end = starts[table], starts[table + 1]
    if hashed:
        return first + ids % (end - first)
    return torch.where((ids >= 0) & (first + ids < end), first + ids, starts[-1])


@recordable
def look_up_tables(
    input: Tensor,
    offsets: Tensor | None,
    scales: Tensor | None,
    weight: Tensor,
    starts: Tensor,
    mode: str,
    sparse: bool,
    hashed: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`EmbeddingTables.forward`."""
    if input.dim() not in (1, 2, 3):
        raise ValueError("input must be [batch, tables], [batch, tables, length], or a vector with offsets")
    ids, starts, tables = input.long(), starts.to(input.device), starts.size(0) - 1
    table = torch.arange(tables, device=input.device)
    if offsets is None:
        ids = ids if ids.dim() == 3 else ids.unsqueeze(2)
        values = F.embedding(_rows(ids, table.unsqueeze(1), starts, hashed), weight, sparse=sparse)
        values = values if scales is None else values * scales.reshape_as(ids).unsqueeze(3)
        out = values.sum(2) if mode == "sum" else values.mean(2)
    else:
        offsets, item = offsets.long(), torch.arange(ids.size(0), device=input.device)
        table = (item.unsqueeze(1) >= offsets[table * ((offsets.size(0) - 1) // tables)]).long().sum(1) - 1
        rows = _rows(ids, table, starts, hashed).masked_fill(item >= offsets[-1], 0)
        # The ids after the last bag form one more, which is dropped.
        bags = embedding_bag(rows, weight, offsets, mode=mode, sparse=sparse, per_sample_weights=scales)[:-1]
        out = bags.reshape(tables, -1, weight.size(1)).transpose(0, 1).contiguous()
    return out.to(weight.dtype if out_dtype is None else out_dtype)
