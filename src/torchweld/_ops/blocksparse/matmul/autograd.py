"""The block-sparse products' operators and Functions. The gradients of each are the two of them again.

Dense operands are `[batch, rows, features]` or `[batch, features, rows]`, and blocks are `[batch, blocks, size, size]`.
A convolution's are `[1, samples, *positions, features]` and `[1, blocks, taps, size, size]`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.library import Function, dtype_of, operator, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._ops.blocksparse.matmul.layout import BlockLayout


class Form(NamedTuple):
    transposed: bool = False  # Multiply by the sparse matrix's transpose.
    features_first: bool = False
    window: str = ""  # Of a convolution: "taps,stride,padding,dilation" for each axis, with spaces between.
    inverse: bool = False  # The convolution is transposed.


@operator()
def block_product(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    key: str,
    transposed: bool,
    features_first: bool = False,
    window: str = "",
    inverse: bool = False,
    backward: bool,
    features: int,
    depth: int = 0,
    height: int = 0,
    width: int = 0,
) -> Tensor:
    """The last three are a convolution's output size, padded on the left. `backward` only names the kernel."""
    if features_first:
        return input.new_empty(input.shape[0], features, input.shape[2])
    return input.new_empty(*input.shape[:2], *(depth, height, width)[6 - input.dim() :], features)


@operator()
def block_sample(
    left: Tensor,
    right: Tensor,
    *,
    key: str,
    features_first: bool = False,
    window: str = "",
    inverse: bool = False,
    backward: bool,
    blocks: int,
    taps: int = 1,
    size: int,
    dtype: torch.dtype,
) -> Tensor:
    """Sums over rows the products of `left`'s features, as block rows, and `right`'s, as block columns."""
    return left.new_empty(left.shape[0], blocks, *([taps] if window else []), size, size, dtype=dtype)


def _product(
    input: Tensor, weight: Tensor, bias: Tensor | None, layout: BlockLayout, form: Form, sizes: Any, backward: bool
) -> Tensor:
    features = layout.grid[1 if form.transposed else 0] * weight.shape[-1]
    depth, height, width = (0, 0, 0, *sizes)[-3:]
    return block_product(
        input, weight, bias=bias, key=layout._key, transposed=form.transposed, features_first=form.features_first,
        window=form.window, inverse=form.inverse, backward=backward,
        features=features, depth=depth, height=height, width=width,
    )  # fmt: skip


class BlockProduct(Function):
    """`input @ weightᵀ + bias` in the input's dtype. The weight's gradient is written straight in the weight's."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layout: BlockLayout, form: Form, sizes: Any
    ) -> Tensor:
        ctx.layout, ctx.form, ctx.dtypes, ctx.sizes = layout, form, (weight.dtype, dtype_of(bias)), input.shape[2:-1]
        weight = cast(weight, input.dtype)
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return _product(input, weight, bias, layout, form, sizes, backward=False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block-sparse product")
        (input, weight), layout, (transposed, features_first, window, inverse) = ctx.saved_tensors, ctx.layout, ctx.form
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            adjoint = Form(not transposed, features_first, window, not inverse)
            grad_input = _product(grad_out, weight, None, layout, adjoint, ctx.sizes, backward=True)
        if ctx.needs_input_grad[1]:
            left, right = (input, grad_out) if transposed else (grad_out, input)
            grad_weight = block_sample(
                left, right, key=layout._key, features_first=features_first, window=window, inverse=inverse,
                backward=True, blocks=weight.shape[1], taps=weight.shape[2], size=weight.shape[-1], dtype=ctx.dtypes[0],
            )  # fmt: skip
        if ctx.needs_input_grad[2] and features_first:
            grad_bias = grad_out.sum((0, 2), dtype=torch.promote_types(grad_out.dtype, ctx.dtypes[1]))
        elif ctx.needs_input_grad[2]:
            grad_bias = column_sums(grad_out, ctx.dtypes[1])
        return grad_input, grad_weight, grad_bias, None, None, None


class BlockScores(Function):
    """The stored blocks of `left @ rightᵀ`, for `[batch, tokens, size]`."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, layout: BlockLayout, size: int) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.layout = layout
        return block_sample(
            left, right, key=layout._key, features_first=True, backward=False,
            blocks=layout.blocks, size=size, dtype=left.dtype,
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block-sparse product")
        left, right = ctx.saved_tensors
        grad_left, grad_right = (
            _product(other, grad_out, None, ctx.layout, Form(index == 1, True), (), backward=True)
            if ctx.needs_input_grad[index]
            else None
            for index, other in enumerate((right, left))
        )
        return grad_left, grad_right, None, None
