"""The softmax operators and their Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, allocate_like, operator, refuse_double_backward


@operator()
def softmax_forward(
    input: Tensor, mask: Tensor | None, seed: Tensor | None, scale: float, is_causal: bool, p: float
) -> tuple[Tensor, Tensor | None]:
    """The probabilities, and with a seed the same after dropout."""
    return input.new_empty(input.shape), allocate_like(input, None if seed is None else input.dtype)


@operator()
def softmax_backward(grad_out: Tensor, probabilities: Tensor, seed: Tensor | None, scale: float, p: float) -> Tensor:
    return probabilities.new_empty(probabilities.shape)


class Softmax(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Tensor | None, seed: Tensor | None, scale: float, is_causal: bool, p: float
    ) -> Tensor:
        probabilities, dropped = softmax_forward(input, mask, seed, scale, is_causal, p)
        ctx.save_for_backward(probabilities, seed)
        ctx.scale, ctx.p = scale, p
        return probabilities if dropped is None else dropped

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("masked_softmax")
        probabilities, seed = ctx.saved_tensors
        # Autograd sums the mask's gradient over the dimensions that it was broadcast along.
        grad_input, grad_mask = (
            softmax_backward(grad_out, probabilities, seed, scale, ctx.p) if ctx.needs_input_grad[index] else None
            for index, scale in enumerate((ctx.scale, 1.0))
        )
        return grad_input, grad_mask, None, None, None, None
