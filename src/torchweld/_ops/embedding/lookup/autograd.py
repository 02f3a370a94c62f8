"""The operators of lookups, and one Function for the three kinds of gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.library import Function, allocate_like, operator, refuse_double_backward, unaliased
from torchweld._core.precision import compute_dtype, upcast
from torchweld._engine.in_backward import update_in_backward
from torchweld._engine.row_update import RowGradient
from torchweld._ops.embedding.lookup import reference
from torchweld._ops.embedding.lookup.reference import Options, SavedIndices


class Route(NamedTuple):
    """Where the table's gradient goes."""

    sparse: bool
    by_frequency: bool
    updater: int | None
    # A sparse gradient leaves out the ids that add nothing, for a host sync. Otherwise one row must take their zeros.
    drops_gaps: bool = False


def row_dtype(rows: int) -> torch.dtype:
    return torch.int32 if rows < 2**31 else torch.int64


@operator()
def embedding_forward(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    layout: Tensor | None,
    scales: Tensor | None,
    *,
    bags: int,
    mode: str,
    padding: int,
    hashed: bool,
    out_dtype: torch.dtype,
    single: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The result, and the parts of a `SavedIndices`."""
    out = weight.new_empty(ids.shape[0] if mode == "take" else bags, weight.shape[1], dtype=out_dtype)
    return (
        out,
        ids.new_empty(ids.shape, dtype=row_dtype(weight.shape[0])),
        allocate_like(ids, None if single or mode == "take" else torch.int64),
        allocate_like(out, torch.float32 if mode == "mean" else None, (bags,)),
        allocate_like(out, torch.int64 if mode == "max" else None),
    )


@operator()
def embedding_dense_gradient(
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    winners: Tensor | None,
    order: Tensor | None,
    total_rows: int,
    dtype: torch.dtype,
) -> Tensor:
    return values.new_empty(total_rows, values.shape[1], dtype=dtype)


@operator()
def embedding_entries(
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    weight: Tensor | None,
    entries_dtype: torch.dtype | None,
    dots_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None]:
    """What each id adds to its row; and its bag's gradient times that row, which is the gradient of its scale."""
    shape = rows.shape[0], values.shape[1]
    return allocate_like(values, entries_dtype, shape), allocate_like(values, dots_dtype, shape[:1])


@operator()
def embedding_update(
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    winners: Tensor | None,
    order: Tensor | None,
    after: Tensor | None,
    updater: int,
) -> Tensor:
    """A compiler sees no change to the table. The result keeps the call alive, and `after` keeps it in order."""
    return values.new_empty((), dtype=torch.float32)


def entry_scales(saved: SavedIndices, scales: Tensor | None, by_frequency: bool, dtype: torch.dtype) -> Tensor | None:
    if saved.counts is not None and saved.sources is not None and len(saved.counts):
        scales = saved.counts.clamp(min=1).reciprocal()[saved.sources]
    if by_frequency:
        ordered = saved.rows.sort().values
        uses = torch.searchsorted(ordered, saved.rows, right=True) - torch.searchsorted(ordered, saved.rows)
        scales = (1 if scales is None else scales) / uses.to(dtype)
    return scales


def sparse_gradient(gradient: RowGradient, shape: torch.Size, dtype: torch.dtype, filler: int, gaps: bool) -> Tensor:
    """Uncoalesced, as torch's is. If there are `gaps`, ids that add nothing become zeros on the row `filler`."""
    rows = gradient.rows.long()
    values: Any = gradient.values
    if gaps or gradient.sources is not None or gradient.scales is not None:
        rows = rows.where(rows >= 0, filler)
        if use_kernels(values) and dtype != torch.float64:
            values = embedding_entries(gradient.rows, values, gradient.sources, gradient.scales, None, dtype, None)[0]
        else:
            values = gradient.entries()
    # A copy, since unscaling and clipping change a gradient in place.
    values = values.to(dtype, copy=values is gradient.values, memory_format=torch.contiguous_format)
    return torch.ops.aten._sparse_coo_tensor_unsafe(rows[None], values, shape, dtype=dtype, device=values.device)


def scale_gradient(gradient: RowGradient, weight: Tensor, dtype: torch.dtype, on_kernels: bool) -> Any:
    """Of each id's factor: its bag's gradient times its row."""
    if on_kernels:
        return embedding_entries(gradient.rows, gradient.values, gradient.sources, None, weight, None, dtype)[1]
    products = gradient.entries() * upcast(weight[gradient.rows])
    return products.sum(1).where(gradient.rows >= 0, 0.0).to(dtype)


def _without_gaps(gradient: RowGradient) -> RowGradient:
    rows, values, sources, scales, *_ = gradient
    kept = (rows >= 0).nonzero()[:, 0]
    return RowGradient(
        rows[kept], values, kept if sources is None else sources[kept], scales if scales is None else scales[kept]
    )


def table_gradient(
    gradient: RowGradient,
    route: Route,
    shape: torch.Size,
    dtype: torch.dtype,
    is_needed: bool,
    on_kernels: bool,
    after: Tensor | None,
    padding: int = -1,
) -> tuple[Tensor | None, Tensor | None]:
    """The weight's gradient and its anchor's. An update waits for `after`, which was computed from the old weight."""
    if route.updater is not None and on_kernels:
        return None, embedding_update(*gradient, after, route.updater)
    if route.updater is not None:
        update_in_backward(route.updater, gradient)
    if route.updater is not None or not is_needed:
        return None, None
    if route.sparse:
        listed = _without_gaps(gradient) if route.drops_gaps else gradient
        return sparse_gradient(listed, shape, dtype, max(padding, 0), padding >= 0), None
    if on_kernels:
        return embedding_dense_gradient(*gradient, shape[0], dtype), None
    sums = gradient.values.new_zeros(shape, dtype=compute_dtype(dtype))
    return sums.index_add_(0, gradient.rows.clamp(min=0), gradient.entries().to(sums.dtype)).to(dtype), None


class Lookup(Function):
    """With an updater, `weight` is detached and `anchor` takes its place in the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scales: Tensor | None,
        anchor: Tensor | None,
        ids: Tensor,
        offsets: Tensor | None,
        layout: Tensor | None,
        options: Options,
        route: Route,
    ) -> Tensor:
        ctx.on_kernels = use_kernels(weight) and options.out_dtype != torch.float64
        if ctx.on_kernels:
            single = offsets is None and bool(ids.shape[0] == options.bags)
            out, *saved = embedding_forward(
                weight, ids, offsets, layout, scales, bags=options.bags, mode=options.mode, padding=options.padding,
                hashed=options.hashed, out_dtype=options.out_dtype, single=single,
            )  # fmt: skip
        else:
            out, (*saved,) = reference.lookup(weight, ids, offsets, layout, scales, options)
            out = unaliased(out)
        ctx.save_for_backward(weight if ctx.needs_input_grad[1] else None, scales, *saved)
        ctx.shape, ctx.dtype, ctx.padding, ctx.route = weight.shape, weight.dtype, options.padding, route
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("embedding")
        weight, scales, *parts = ctx.saved_tensors
        saved, grad_scales = SavedIndices(*parts), None
        if ctx.needs_input_grad[1]:
            unscaled = RowGradient(saved.rows, grad_out, saved.sources)
            grad_scales = scale_gradient(unscaled, weight, scales.dtype, ctx.on_kernels)
        scales = entry_scales(saved, scales, ctx.route.by_frequency, compute_dtype(ctx.dtype))
        grad_weight, grad_anchor = table_gradient(
            RowGradient(saved.rows, grad_out, saved.sources, scales, saved.winners), ctx.route, ctx.shape, ctx.dtype,
            ctx.needs_input_grad[0], ctx.on_kernels, grad_scales, ctx.padding,
        )  # fmt: skip
        return grad_weight, grad_scales, grad_anchor, None, None, None, None, None
