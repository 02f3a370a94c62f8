"""The gated activation's operators and Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


@operator()
def gated_forward(gate: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, p: float) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // (2 if up is None else 1))


@operator()
def gated_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, p: float, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `gate` and `up`, and on request the forward result again."""
    out = allocate_like(grad_out, gate.dtype if recompute else None)
    return gate.new_empty(gate.shape), allocate_like(gate, dtype_of(up)), out


class Gated(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, p: float) -> Tensor:
        ctx.save_for_backward(gate, up, seed)
        ctx.activation, ctx.p = activation, p
        return gated_forward(gate, up, seed, activation, p)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("gated activation")
        gate, up, seed = ctx.saved_tensors
        grad_gate, grad_up, _ = gated_backward(grad_out, gate, up, seed, ctx.activation, ctx.p, False)
        return grad_gate, grad_up, None, None, None
