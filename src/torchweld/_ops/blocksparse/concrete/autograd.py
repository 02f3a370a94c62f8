"""The concrete gate's operator and Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator()
def concrete_gate(
    log_alpha: Tensor, grad_out: Tensor | None, seed: Tensor | None, sharpness: float, low: float, span: float
) -> Tensor:
    """The gate; or with `grad_out`, the gradient of `log_alpha`."""
    return log_alpha.new_empty(log_alpha.shape)


class ConcreteGate(Function):
    @staticmethod
    def forward(ctx: Any, log_alpha: Tensor, seed: Tensor | None, sharpness: float, low: float, span: float) -> Tensor:
        ctx.save_for_backward(log_alpha, seed)
        ctx.shape = sharpness, low, span
        return concrete_gate(log_alpha, None, seed, sharpness, low, span)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("concrete_gate")
        log_alpha, seed = ctx.saved_tensors
        return concrete_gate(log_alpha, grad_out, seed, *ctx.shape), None, None, None, None
