"""The block-sparse products: checks and functions."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from torchweld._core.backend import use_dot_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_placed
from torchweld._core.library import distinct
from torchweld._core.portable import move_axis
from torchweld._core.precision import autocast_dtype, for_matmul
from torchweld._ops.blocksparse.matmul import reference
from torchweld._ops.blocksparse.matmul.autograd import BlockProduct, BlockScores, Form
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, BlockLayout, check_blocks, check_layout

Sizes = int | Sequence[int]
_OP = "block-sparse products"


def check_same_dtype(name: str, tensor: Tensor, input: Tensor) -> None:
    if (autocast_dtype(tensor) or tensor.dtype) != input.dtype:
        raise TypeError(f"{name} must be {input.dtype} like the input, got {tensor.dtype}")


def gated_blocks(weight: Tensor, gate: Tensor | None) -> Tensor:
    return weight if gate is None else (weight * gate.reshape(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


def _operands(
    input: Tensor, axis: int, dims: int, weight: Tensor, layout: BlockLayout, bias: Tensor | None, gate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The checked input and weight, ready to multiply. `dims` counts the weight's axes of taps."""
    check_layout(layout)
    size = check_blocks("weight", weight, layout, 0)
    if weight.dim() != 3 + dims:
        raise ValueError(f"weight must be [blocks, {'taps, ' * dims}size, size], got shape {tuple(weight.shape)}")
    if input.dim() == 0 or input.shape[axis] != layout.grid[1] * size:
        raise ValueError(
            f"input must have the layout's {layout.grid[1]} blocks of {size} features in dimension {axis}, "
            f"got shape {tuple(input.shape)}"
        )
    check_placed("weight", weight, weight.shape, input.device)
    check_operand("bias", bias, (layout.grid[0] * size,), input)
    check_operand("gate", gate, (layout.blocks,), input)
    input = for_matmul(input)
    check_same_dtype("weight", weight, input)
    return input, gated_blocks(weight, gate)


def block_sparse_linear(
    input: Tensor,
    weight: Tensor,
    layout: BlockLayout,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    feature_dim: int = -1,
) -> Tensor:
    """`torch.nn.functional.linear` with only some blocks of the weight.

    Args:
        input: `[..., in features]`.
        weight: `[blocks, size, size]`: the stored blocks of the `[out, in]` matrix, in row-major order.
        layout: A `BlockLayout` of `[out blocks, in blocks]`.
        bias: `[out features]`.
        gate: `[blocks]`, a factor on each block.
        feature_dim: -1, or 0 for an input and output of `[features, ...]`.
    """
    check_float("input", input)
    check_choice("feature_dim", feature_dim, (-1, 0))
    input, weight = _operands(input, feature_dim, 0, weight, layout, bias, gate)
    if not use_dot_kernels(input, _OP):
        return move_axis(reference.linear(move_axis(input, feature_dim, -1), weight, layout, bias), -1, feature_dim)
    first, features = feature_dim == 0, input.shape[feature_dim]
    rows = input.reshape(1, features, -1) if first else input.reshape(1, -1, features)
    out = BlockProduct.apply(rows, weight[None], bias, layout, Form(False, first), ())
    return out.view(out.shape[1], *input.shape[1:]) if first else out.view(*input.shape[:-1], out.shape[2])


def per_axis(name: str, value: Sizes, dims: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * dims
    if len(values) != dims or not all(isinstance(item, int) and item >= least for item in values):
        raise ValueError(f"{name} must be one integer or {dims}, each at least {least}, got {value!r}")
    return values  # type: ignore[return-value]


def _convolve(
    input: Tensor,
    weight: Tensor,
    layout: BlockLayout,
    bias: Tensor | None,
    gate: Tensor | None,
    options: tuple[Sizes, Sizes, Sizes],
    output_padding: Sizes | None,
) -> Tensor:
    check_float("input", input)
    dims = input.dim() - 2
    if not 1 <= dims <= 3:
        raise ValueError(f"input must be [batch, channels] and 1 to 3 more dimensions, got {tuple(input.shape)}")
    input, weight = _operands(input, 1, dims, weight, layout, bias, gate)
    stride, padding = per_axis("stride", options[0], dims, 1), per_axis("padding", options[1], dims, 0)
    dilation, taps = per_axis("dilation", options[2], dims, 1), weight.shape[1:-2]
    extra = None if output_padding is None else per_axis("output_padding", output_padding, dims, 0)
    sizes = []
    for axis, size in enumerate(input.shape[2:]):
        overhang = dilation[axis] * (taps[axis] - 1) - 2 * padding[axis]
        if extra is None:
            sizes.append((size - overhang - 1) // stride[axis] + 1)
        elif extra[axis] < max(stride[axis], dilation[axis]):
            sizes.append((size - 1) * stride[axis] + overhang + extra[axis] + 1)
        else:
            raise ValueError(f"output_padding must be below the stride or the dilation, got {output_padding}")
    if any(size < 1 for size in (*sizes, *taps, *input.shape[2:])):
        raise ValueError(f"input must be large enough for {tuple(taps)} taps, got shape {tuple(input.shape)}")
    if any(input.shape[0] * math.prod(extent) >= 2**31 for extent in (sizes, input.shape[2:])):
        raise ValueError(f"input and output must have fewer than 2^31 positions, got shape {tuple(input.shape)}")
    if not use_dot_kernels(input, _OP):
        return reference.convolution(input, weight, layout, bias, stride, padding, dilation, extra)
    axes = zip(taps, stride, padding, dilation, strict=True)
    window = " ".join([",".join([str(operator.index(number)) for number in axis]) for axis in axes])
    form = Form(False, False, window, extra is not None)
    rows = input.movedim(1, -1).contiguous()[None]
    return BlockProduct.apply(rows, weight.flatten(1, -3)[None], bias, layout, form, sizes).squeeze(0).movedim(-1, 1)


def block_sparse_conv(
    input: Tensor,
    weight: Tensor,
    layout: BlockLayout,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    gate: Tensor | None = None,
) -> Tensor:
    """Torch's convolution in 1 to 3 dimensions, between only some blocks of channels. It works channels-last.

    `bias`, `stride`, `padding` and `dilation` are torch's, with the padding in numbers only.

    Args:
        input: `[batch, in channels]` and 1 to 3 more dimensions.
        weight: `[blocks, *taps, size, size]`, with output channels before input channels.
        layout: A `BlockLayout` of `[out blocks, in blocks]`.
        gate: `[blocks]`, a factor on each block.
    """
    return _convolve(input, weight, layout, bias, gate, (stride, padding, dilation), None)


def block_sparse_conv_transpose(
    input: Tensor,
    weight: Tensor,
    layout: BlockLayout,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    gate: Tensor | None = None,
) -> Tensor:
    """Torch's transposed convolution in 1 to 3 dimensions, between only some blocks of channels.

    It takes the arguments of `block_sparse_conv`, and torch's `output_padding`. Unlike torch's, its weight and layout
    have outputs before inputs.
    """
    return _convolve(input, weight, layout, bias, gate, (stride, padding, dilation), output_padding)


def _by_token(name: str, tensor: Tensor, layout: BlockLayout, side: int, size: int) -> Tensor:
    """Checks a dense operand that lies along the layout's rows (-2) or columns (-1), and returns it in 3 dimensions."""
    check_float(name, tensor)
    wanted = (*layout.shape[:-2], layout.shape[side] * size)
    if tensor.shape[-1 - len(wanted) : -1] != wanted:
        raise ValueError(f"{name} must be [..., {', '.join(map(str, wanted))}, size], got {tuple(tensor.shape)}")
    batch = math.prod(tensor.shape[: -1 - len(wanted)])
    return for_matmul(tensor).reshape(batch, layout.grid[side] * size, tensor.shape[-1])


def block_sparse_scores(query: Tensor, key: Tensor, layout: BlockLayout, *, block_size: int) -> Tensor:
    """The stored blocks of `query @ key.mT`.

    Args:
        query: `[..., queries, size]`, or `[..., heads, queries, size]` if the layout has heads.
        key: The same for the keys.
        layout: A `BlockLayout` of `[query blocks, key blocks]` or `[heads, query blocks, key blocks]`.
        block_size: 8, 16, 32, 64 or 128.

    Returns:
        `[..., blocks, block_size, block_size]`, in row-major order, and one head's blocks after another's.
    """
    check_layout(layout, heads=True)
    check_choice("block_size", block_size, BLOCK_SIZES)
    left, right = _by_token("query", query, layout, -2, block_size), _by_token("key", key, layout, -1, block_size)
    check_placed("key", key, (*query.shape[:-2], key.shape[-2], query.shape[-1]), query.device)
    check_same_dtype("key", key, left)
    if not use_dot_kernels(left, _OP):
        scores = reference.matmul(for_matmul(query), for_matmul(key).transpose(-2, -1))
        return reference.to_blocks(scores, layout).to(left.dtype)
    out = BlockScores.apply(*distinct(left, right), layout, block_size)
    return out.view(*query.shape[: -len(layout.shape)], *out.shape[1:])


def block_sparse_matmul(blocks: Tensor, value: Tensor, layout: BlockLayout, *, transpose: bool = False) -> Tensor:
    """`matrix @ value` for a block-sparse matrix.

    Args:
        blocks: The matrix, as `block_sparse_scores` gives it.
        value: `[..., tokens, size]`, or `[..., heads, tokens, size]` if the layout has heads.
        layout: The matrix's `BlockLayout`.
        transpose: Give `matrix.mT @ value`.
    """
    check_layout(layout, heads=True)
    size = check_blocks("blocks", blocks, layout, -3)
    right = _by_token("value", value, layout, -2 if transpose else -1, size)
    check_placed("blocks", blocks, (*value.shape[: -len(layout.shape)], *blocks.shape[-3:]), value.device)
    check_same_dtype("blocks", blocks, right)
    if not use_dot_kernels(right, _OP):
        matrix = reference.to_dense(for_matmul(blocks), layout)
        return reference.matmul(matrix.transpose(-2, -1) if transpose else matrix, for_matmul(value)).to(right.dtype)
    weight = blocks.reshape(right.shape[0], *blocks.shape[-3:])
    out = BlockProduct.apply(right, weight, None, layout, Form(transpose, True), ())
    return out.view(*value.shape[:-2], layout.shape[-1 if transpose else -2] * size, value.shape[-1])
