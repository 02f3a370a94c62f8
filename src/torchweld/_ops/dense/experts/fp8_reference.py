"""The experts' FP8 products in plain torch. They choose the same scales as the kernels, and round in the same way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.library import Function
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8.formats import GRADIENTS, VALUES
from torchweld._ops.dense.fp8.reference import as_if_in_fp8


def _weight_in_fp8(weight: Tensor, transposed: bool, is_forward: bool) -> Tensor:
    """Rows as they lie in memory get scales of their own in the direction that sums along them."""
    stored = weight.mT if transposed else weight
    rounded = as_if_in_fp8(stored.flatten(0, 1), VALUES, by_rows=is_forward != transposed).view(stored.shape)
    return rounded.mT if transposed else rounded


class _Product(Function):
    """Multiplies each row by its expert's weight. `chosen` is `[experts, rows, 1]`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, chosen: Tensor, transposed: bool, is_last: bool) -> Tensor:
        ctx.save_for_backward(rows, weight, chosen)
        ctx.transposed, ctx.is_last = transposed, is_last
        rounded = as_if_in_fp8(rows, VALUES, by_rows=True)
        return _by_expert(rounded, _weight_in_fp8(weight, transposed, True).mT, chosen)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, chosen = ctx.saved_tensors
        grad, rows = as_if_in_fp8(grad_out, GRADIENTS), as_if_in_fp8(rows, VALUES)
        with torch.autocast(rows.device.type, enabled=False):
            grad_weight = torch.stack([grad.where(own, 0).t() @ rows.where(own, 0) for own in chosen.unbind()])
            grad = as_if_in_fp8(grad_out, VALUES, by_rows=True) if ctx.is_last else grad
            grad_rows = _by_expert(grad, _weight_in_fp8(weight, ctx.transposed, False), chosen)
        return grad_rows, grad_weight, None, None, None


def _by_expert(rows: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    out = rows.new_zeros(rows.shape[0], matrices.shape[2])
    for matrix, own in zip(matrices.unbind(), chosen.unbind(), strict=True):
        out = torch.where(own, rows @ matrix, out)
    return out


def _stored_as(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()


def routed_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    gate: Gate,
    dtype: torch.dtype,
    transposed: tuple[bool, bool],
) -> Tensor:
    """For matrices, and without the second bias. Each choice of each token is a row."""
    ids, count = experts.flatten(), gate_up_weight.shape[0]
    chosen = (ids == torch.arange(count, device=ids.device)[:, None])[:, :, None]
    with torch.autocast(input.device.type, enabled=False):
        rows = input.float().repeat_interleave(experts.shape[1], 0)
        projected = _Product.apply(rows, gate_up_weight.float(), chosen, transposed[0], False)
        if bias is not None:
            projected = projected + F.pad(bias.float(), (0, 0, 0, 1))[ids.long()]
        scales = weights.float().flatten().where(ids < count, 0)[:, None]
        # Forward rounds only the gate's result. Backward has its inputs, as they were stored.
        again = gate(_stored_as(projected, dtype)) * scales
        hidden = _stored_as(gate(projected) * scales, dtype).detach() + (again - again.detach())
        outputs = _Product.apply(hidden, down_weight.float(), chosen, transposed[1], True)
        return outputs.unflatten(0, experts.shape).sum(1).to(dtype)
