"""The adapters' operators, and the Functions that join them to their layers' products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import as_matrix, linear_product
from torchweld._core.versions import under_dispatch_mode
from torchweld._ops.dense.fp8.stack import stack_backward, stack_forward
from torchweld._ops.dense.gated.autograd import gated_forward
from torchweld._ops.dense.linear.projections import LayerGradients
from torchweld._ops.dense.lora.reference import Plan, by_bundle, padded_rank, sort_out


@operator(mutates=["results"])
def lora_forward(
    results: Sequence[Tensor],
    input: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scales: Sequence[float],
    seed: Tensor | None,
    p: float,
    dtype: torch.dtype,
) -> Tensor:
    """Adds a bundle's adapters to their layers' contiguous results. Returns each one's `A(dropout(input))`."""
    return input.new_empty(size=(len(a), *input.shape[:-1], padded_rank(a[0].shape[0])), dtype=dtype)


@operator(mutates=["grad_input", "grad_gate", "grad_up", "grad_a", "grad_b"])
def lora_backward(
    grad_input: Tensor | None,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    grad_a: Sequence[Tensor],
    grad_b: Sequence[Tensor],
    *,
    grads: Sequence[Tensor],
    hidden: Tensor,
    input: Tensor | None,
    up: Tensor | None,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scales: Sequence[float],
    seed: Tensor | None,
    p: float,
    activation: str,
) -> None:
    """Writes a bundle's gradients, unless their list is empty, and adds its share to `grad_input`.

    With an activation, the adapters took `activation(input) * up`, whose gradient `grad_input` is. Given `grad_gate`,
    that sum is not stored, and the gate's backward follows in the same pass.
    """


def _layers(plan: Plan, weights: Sequence[Tensor], biases: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
    """Each layer's weight and bias in the products' dtype."""
    if plan.operands is None:
        return [cast(weight, plan.dtype) for weight in weights], [cast(bias, plan.dtype) for bias in biases]
    matrices, shifts = plan.operands
    if len(matrices) == len(weights):
        return matrices, shifts
    widths = [weight.shape[0] for weight in weights]
    return matrices[0].split(widths), [None] * len(widths) if shifts[0] is None else shifts[0].split(widths)


def _add_adapters(
    results: Sequence[Tensor], rows: Tensor, plan: Plan, seeds: Sequence[Any], factors: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The results with the adapters added, in their own memory, and each bundle's hidden values."""
    # Selective checkpointing keeps the products that its mode sees, and gives them out again in a recomputation.
    results = [result.clone() for result in results] if under_dispatch_mode() else results
    # A view made in a Function could not be modified in place afterwards, so each result is detached from its base.
    sums = [result.contiguous().detach() for result in results]
    return sums, [
        lora_forward([sums[layer] for layer in layers], rows, a, b, scales, seed, p, dtype)
        for (layers, scales, p, dtype), seed, (a, b) in zip(plan.bundles, seeds, factors, strict=True)
    ]


def _adapter_gradients(
    ctx: Any, grads: Sequence[Any], total: Tensor | None, input: Any, up: Tensor | None, saved: Sequence[Any]
) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
    """The gradients of the input, of `up` and of the factors. `total` is the layers' share of the first, as a matrix.

    `saved` has each bundle's seed, then each one's hidden values, and then the factors.
    """
    plan, count = ctx.plan, len(ctx.plan.bundles)
    factors = by_bundle(plan, saved[2 * count :])
    needs = by_bundle(plan, ctx.needs_input_grad[-plan.factors :])
    grad_gate, grad_up, results = None, None, []
    for index, (layers, scales, p, _) in enumerate(plan.bundles):
        if plan.activation is not None and total is not None and index == count - 1:
            grad_gate, grad_up = input.new_empty(size=input.shape), allocate_like(input, dtype_of(up))
        a, b = factors[index]
        grad_a = [factor.new_empty(size=factor.shape) for factor in a] if any(needs[index][0]) else []
        grad_b = [factor.new_empty(size=factor.shape) for factor in b] if any(needs[index][1]) else []
        upstream = [
            factor.new_zeros(*ctx.shape[:-1], len(factor), dtype=plan.dtype) if grads[layer] is None else grads[layer]
            for layer, factor in zip(layers, b, strict=True)
        ]
        lora_backward(
            total, grad_gate, grad_up, grad_a, grad_b, grads=upstream, hidden=saved[count + index], input=input, up=up,
            a=a, b=b, scales=scales, seed=saved[index], p=p, activation=plan.activation or "",
        )  # fmt: skip
        for written in (grad_a, grad_b):
            results += [
                written[at] if written and grads[layer] is not None else None for at, layer in enumerate(layers)
            ]
    return grad_gate if plan.activation is not None or total is None else total.view(size=ctx.shape), grad_up, results


class Adapted(Function):
    """cuBLAS does the layers' products. For each bundle, two launches then add to their results, in each direction."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, up: Any, plan: Plan, seeds: Sequence[Any], *params: Any) -> tuple[Tensor, ...]:
        weights, biases, factors = sort_out(plan, params)
        source, linear = cast(input, plan.dtype), cast(up, plan.dtype)
        rows = source if plan.activation is None else gated_forward(source, linear, None, plan.activation, 0.0)
        scales: Sequence[Tensor | None] = None, None
        if plan.fp8:
            matrices, (products, scales) = weights, stack_forward(rows, weights, biases, plan.dtype, plan.copies)
        else:
            matrices, shifts = _layers(plan, weights, biases)
            products = [linear_product(rows, *layer) for layer in zip(matrices, shifts, strict=True)]
        results, hidden = _add_adapters(products, rows, plan, seeds, factors)
        ctx.set_materialize_grads(False)
        ctx.plan = plan if plan.operands is None else plan._replace(operands=None)
        ctx.shape, ctx.input_dtype = rows.shape, input.dtype
        ctx.dtypes = [dtype_of(param) for param in (*weights, *biases)]
        needs = ctx.needs_input_grad[4:]
        keeps = plan.activation is not None or any(needs[: len(weights)]) or any(needs[len(ctx.dtypes) :])
        inputs = source if keeps else None, linear, *scales
        ctx.save_for_backward(*inputs, *matrices, *seeds, *hidden, *params[len(ctx.dtypes) :])
        return (*results, input.view_as(input)) if plan.passthrough else tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("LoRA")
        plan, needs, count = ctx.plan, ctx.needs_input_grad, len(ctx.dtypes) // 2
        if all(grad is None for grad in grads[:count]):
            return grads[-1], *[None] * (len(needs) - 1)
        input, up, row_scales, weight_scales, *saved = ctx.saved_tensors
        rows, total_dtype = input, ctx.input_dtype if plan.activation is None else plan.dtype
        if plan.activation is not None and any(needs[4 : 4 + count]):
            rows = gated_forward(input, up, None, plan.activation, 0.0)
        passed = as_matrix(grads[-1].contiguous()) if needs[0] and plan.passthrough and grads[-1] is not None else None
        wanted = total_dtype if needs[0] or needs[1] else None
        dtypes = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, needs[4 : 4 + 2 * count], strict=True)]
        if plan.fp8:
            scales = row_scales, weight_scales
            total, params = stack_backward(grads[:count], rows, saved[:count], scales, plan.copies, wanted, dtypes)
            total = total if total is None or passed is None else total.add_(passed)
        else:
            layers = LayerGradients(rows, wanted, passed)
            pairs = [layers.add(grads[index], saved[index], *dtypes[index::count]) for index in range(count)]
            total, params = layers.total, [pair[side] for side in (0, 1) for pair in pairs]
        grad_input, grad_up, factors = _adapter_gradients(ctx, grads, total, input, up, saved[count:])
        return grad_input, grad_up, None, None, *params, *factors
