"""The lookup in tables of several widths. Forward is one launch, and backward sorts all the ids once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.library import Function, allocate_like, operator, refuse_double_backward, unaliased
from torchweld._core.precision import compute_dtype
from torchweld._engine.row_update import RowGradient
from torchweld._ops.embedding.lookup import reference
from torchweld._ops.embedding.lookup.autograd import Route, entry_scales, row_dtype, scale_gradient, table_gradient
from torchweld._ops.embedding.lookup.layout import Plan
from torchweld._ops.embedding.lookup.reference import Options, SavedIndices


class Mixture(NamedTuple):
    plan: Plan
    options: Options
    routes: tuple[Route, ...]


@operator()
def embedding_mixed_forward(
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    layout: Tensor,
    scales: Tensor | None,
    *,
    features: Sequence[int],
    bags: int,
    mode: str,
    hashed: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The result, and the first parts of a `SavedIndices`. `features` counts those of each weight."""
    columns = sum(count * weight.shape[1] for count, weight in zip(features, weights, strict=True))
    out = ids.new_empty(bags // layout.shape[0], columns, dtype=out_dtype)
    return (
        out,
        ids.new_empty(ids.shape, dtype=row_dtype(sum(weight.shape[0] for weight in weights))),
        ids.new_empty(ids.shape, dtype=torch.int64),
        allocate_like(out, torch.float32 if mode == "mean" else None, (bags,)),
    )


def _within(rows: Tensor, first: int, count: int) -> Tensor:
    local = rows - first
    return local.where((local >= 0) & (local < count), -1)


class MixedLookup(Function):
    """`tensors` are the weights, and then for each an anchor or None, as `Lookup` has them."""

    @staticmethod
    def forward(
        ctx: Any, scales: Tensor | None, ids: Tensor, offsets: Tensor | None, layout: Tensor, mixture: Mixture,
        *tensors: Any,
    ) -> Tensor:  # fmt: skip
        (plan, options, routes), weights = mixture, tensors[: len(tensors) // 2]
        ctx.on_kernels = all([use_kernels(weight) for weight in weights]) and options.out_dtype != torch.float64  # noqa: C419
        if ctx.on_kernels:
            out, *saved = embedding_mixed_forward(
                list(weights), ids, offsets, layout, scales, features=[len(group.features) for group in plan.groups],
                bags=options.bags, mode=options.mode, hashed=options.hashed, out_dtype=options.out_dtype,
            )  # fmt: skip
        else:
            out, (*saved, _) = reference.mixed_lookup(weights, ids, offsets, layout, scales, options, plan)
            out = unaliased(out)
        ctx.save_for_backward(scales, *saved, *(weights if ctx.needs_input_grad[0] else ()))
        ctx.plan, ctx.routes, ctx.dtypes = plan, routes, [weight.dtype for weight in weights]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("embedding")
        scales, rows, sources, counts, *weights = ctx.saved_tensors
        groups, vectors = ctx.plan.groups, grad_out.split(ctx.plan.feature_widths, 1)
        factors = entry_scales(SavedIndices(rows, sources, counts, None), scales, False, compute_dtype(ctx.dtypes[0]))
        is_sorted = ctx.on_kernels and all(route.updater is not None or not route.sparse for route in ctx.routes)
        keys, order = rows.sort(stable=True) if is_sorted else (rows, None)
        first_row, first_bag, grad_scales, grads = 0, 0, None, []
        for index, (group, route) in enumerate(zip(groups, ctx.routes, strict=True)):
            values = torch.stack([vectors[feature] for feature in group.features], 1).flatten(0, 1)
            size, bags, dots = sum(group.sizes), sources - first_bag if index else sources, None
            if weights:
                own = RowGradient(_within(rows, first_row, size), values, bags)
                dots = scale_gradient(own, weights[index], scales.dtype, ctx.on_kernels)
                grad_scales = dots if grad_scales is None else grad_scales + dots
            gradient = RowGradient(_within(keys, first_row, size), values, bags, factors, None, order)
            table = torch.Size((size, group.width)), ctx.dtypes[index], ctx.needs_input_grad[5 + index]
            grads.append(table_gradient(gradient, route, *table, ctx.on_kernels, dots))
            first_row, first_bag = first_row + size, first_bag + values.shape[0]
        return grad_scales, None, None, None, None, *itertools.chain(*zip(*grads, strict=True))
