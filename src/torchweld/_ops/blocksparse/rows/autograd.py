"""The operators and Functions along a sparse matrix's rows."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._ops.blocksparse.matmul.layout import BlockLayout


@operator()
def block_softmax_forward(
    input: Tensor, masks: Tensor | None, key: str, scale: float, is_causal: bool, prefix: int
) -> Tensor:
    return input.new_empty(input.shape)


@operator()
def block_softmax_backward(grad_out: Tensor, probabilities: Tensor, key: str, scale: float) -> Tensor:
    return probabilities.new_empty(probabilities.shape)


@operator()
def block_normalize(
    weight: Tensor, gain: Tensor | None, grad_out: Tensor | None, key: str, eps: float
) -> tuple[Tensor, Tensor | None]:
    """The normalised weight; or with `grad_out`, the gradients of the weight and the gain."""
    grad_gain = None if gain is None or grad_out is None else allocate_like(gain, dtype_of(gain))
    return weight.new_empty(weight.shape), grad_gain


@operator(mutates=("target",))
def copy_closed_blocks(target: Tensor, source: Tensor, gate: Tensor) -> None:
    """Copies, between contiguous tensors, only the blocks whose gate is zero."""


class BlockSoftmax(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, masks: Tensor | None, layout: BlockLayout, scale: float, is_causal: bool, prefix: int
    ) -> Tensor:
        out = block_softmax_forward(input, masks, layout._key, scale, is_causal, prefix)
        ctx.save_for_backward(out)
        ctx.layout, ctx.scale = layout, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block_sparse_softmax")
        grad = block_softmax_backward(grad_out, ctx.saved_tensors[0], ctx.layout._key, ctx.scale)
        return grad, None, None, None, None, None


class BlockWeightNorm(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor | None, layout: BlockLayout, eps: float) -> Tensor:
        ctx.save_for_backward(weight, gain)
        ctx.layout, ctx.eps = layout, eps
        return block_normalize(weight, gain, None, layout._key, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block_sparse_weight_norm")
        weight, gain = ctx.saved_tensors
        return *block_normalize(weight, gain, grad_out, ctx.layout._key, ctx.eps), None, None
