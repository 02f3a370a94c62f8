"""`routed_mlp` and `grouped_linear`: checks and functions."""

import math

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import use_dot_kernels
from torchweld._core.checks import check_choice, check_float, check_integers, check_operand, require
from torchweld._core.portable import recorded_as
from torchweld._core.precision import autocast_dtype, cast
from torchweld._core.products import as_matrix, linear_product
from torchweld._ops.dense.experts import fp8_reference, portable, reference
from torchweld._ops.dense.experts.autograd import GroupedLinear, RoutedMLP
from torchweld._ops.dense.experts.fp8_autograd import RoutedMLPInFP8, Storage
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8.copies import Copies
from torchweld._ops.dense.linear.api import check_features

_MOST_ROWS = 2**30


def checked_gate(activation: str, interleaved: bool, alpha: float, limit: float | None, up_offset: float) -> Gate:
    check_choice("activation", activation, ACTIVATIONS)
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive, got {alpha}")
    if limit is not None and not limit > 0:
        raise ValueError(f"limit must be positive or None, got {limit}")
    if not -math.inf < up_offset < math.inf:
        raise ValueError(f"up_offset must be finite, got {up_offset}")
    return Gate(activation, bool(interleaved), float(alpha), None if limit is None else float(limit), float(up_offset))


def check_routing(input: Tensor, experts: Tensor, weights: Tensor) -> None:
    check_float("weights", weights)
    if weights.dim() != input.dim() or weights.shape[-1] == 0:
        raise ValueError(
            f"weights must have the input's leading dimensions {tuple(input.shape[:-1])} and then one or more choices, "
            f"got shape {tuple(weights.shape)}"
        )
    check_operand("weights", weights, (*input.shape[:-1], weights.shape[-1]), input)
    check_integers("experts", experts, weights.shape, input.device)
    _check_rows("experts", experts.numel())


def check_ids(experts: Tensor, count: int) -> None:
    """The kernels do this as they sort."""
    require((experts >= 0) & (experts <= count), f"experts must hold ids from 0 to {count}", IndexError)


def _check_rows(name: str, rows: int) -> None:
    if rows > _MOST_ROWS:
        raise ValueError(f"{name} must give at most 2^30 rows to multiply, got {rows}")


def _check_weight(name: str, weight: Tensor, layout: str, width: int, input: Tensor) -> None:
    check_float(name, weight)
    if weight.dim() != 3 or weight.shape[2] != width or 0 in weight.shape:
        raise ValueError(f"{name} must have shape ({layout}, {width}), with no size of 0, got {tuple(weight.shape)}")
    check_operand(name, weight, weight.shape, input)
    if (autocast_dtype(weight) or weight.dtype) != (autocast_dtype(input) or input.dtype):
        raise TypeError(f"{name} must be {input.dtype} like the input, or autocast must be on, got {weight.dtype}")


def checked_dtype(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> torch.dtype:
    """Checks the tensors that `routed_mlp` takes, and returns the dtype of its result."""
    width = check_features(input)
    _check_weight("gate_up_weight", gate_up_weight, "experts, 2 * inner", width, input)
    count, both = gate_up_weight.shape[:2]
    if both % 2:
        raise ValueError(f"gate_up_weight must have an even number of rows, got shape {tuple(gate_up_weight.shape)}")
    check_operand("down_weight", down_weight, (count, width, both // 2), input)
    _check_weight("down_weight", down_weight, "experts, width", both // 2, input)
    check_operand("gate_up_bias", gate_up_bias, (count, both), input)
    check_operand("down_bias", down_bias, (count, width), input)
    check_routing(input, experts, weights)
    return autocast_dtype(input) or input.dtype


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(2) > weight.stride(1)


def run_experts(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: Gate,
    dtype: torch.dtype,
    fp8: tuple[Copies | None, Copies | None] | None = None,
) -> Tensor:
    """`routed_mlp` in `dtype`, for arguments that have been checked.

    Args:
        fp8: Multiply in FP8, with these kept copies of the two weights, if they have any.
    """
    count, has_kernels = gate_up_weight.shape[0], use_dot_kernels(input, "routed_mlp")
    if input.is_cpu or not has_kernels:
        check_ids(experts, count)
    if not has_kernels and fp8 is None:
        return reference.routed_mlp(
            input, gate_up_weight, down_weight, experts, weights, gate_up_bias, down_bias, gate, dtype
        )
    experts, weights = as_matrix(experts), as_matrix(weights)
    operands = as_matrix(input), gate_up_weight, down_weight, experts, weights, gate_up_bias
    is_differentiated = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in operands)
    if fp8 is None:
        out = RoutedMLP.apply(*operands, gate, dtype, is_differentiated)
    else:
        swapped = is_transposed(gate_up_weight), is_transposed(down_weight)
        if has_kernels:
            storages = Storage(swapped[0], fp8[0]), Storage(swapped[1], fp8[1])
            out = RoutedMLPInFP8.apply(*operands, gate, dtype, is_differentiated, storages)
        else:
            out = fp8_reference.routed_mlp(*operands, gate, dtype, swapped)
    if down_bias is not None:
        # Mixing the biases for each token is a small dense product, and is cheaper than adding one to each row.
        chosen = experts[:, :, None] == torch.arange(count, device=input.device)
        mix = torch.where(chosen, weights[:, :, None], 0.0).sum(1)
        out = out + cast(linear_product(cast(mix, dtype), cast(down_bias, dtype).t(), None), dtype)
    return out if input.dim() == 2 else out.view(input.shape)


@recorded_as(portable.routed_mlp)
def routed_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """Runs each token through the gated MLPs that it chose, and sums their results with its routing weights.

    An expert computes `down(activation(gate) * up)`. No token is dropped, and the host never waits for the GPU.

    Args:
        input: `[..., width]`.
        gate_up_weight: `[experts, 2 * inner, width]`: each expert's gate projection, and then its up projection. For
            weights that are stored with their last two dimensions swapped, pass `weight.mT`, which is not copied.
        down_weight: `[experts, width, inner]`.
        experts: `[..., k]`, each token's choices, which may repeat. An id equal to the number of experts chooses none.
            Any other bad id raises on a CPU, and trips a device assert on a GPU.
        weights: `[..., k]`, the routing weights, in any floating-point dtype.
        activation: One of `bias_activation`'s.
        gate_up_bias: `[experts, 2 * inner]`.
        down_bias: `[experts, width]`.
        interleaved: The rows of `gate_up_weight` alternate between gate and up.
        alpha: Use `activation(alpha * gate) / alpha`. For SiLU that is `gate * sigmoid(alpha * gate)`.
        limit: First clamp `gate` to at most this, and `up` to within this of zero.
        up_offset: Add this to `up`, after the clamp.
    """
    gate = checked_gate(activation, interleaved, alpha, limit, up_offset)
    operands = input, gate_up_weight, down_weight, experts, weights, gate_up_bias, down_bias
    return run_experts(*operands, gate, checked_dtype(*operands))


def run_groups(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`grouped_linear` in `dtype`, for arguments that have been checked."""
    has_kernels = use_dot_kernels(input, "grouped_linear")
    if input.is_cpu or not has_kernels:
        rising = offsets.diff(prepend=offsets.new_zeros(1)) >= 0
        require(rising & (offsets <= input.shape[0]), "offsets must rise from 0 to at most the number of rows")
    return (GroupedLinear.apply if has_kernels else reference.grouped_linear)(input, weight, offsets, bias, dtype)


@recorded_as(portable.grouped_linear)
def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """Gives each group of adjacent rows a linear layer of its own, in one launch and with no wait for the GPU.

    Args:
        input: `[rows, in]`, sorted by group.
        weight: `[groups, out, in]`. A `weight.mT` is not copied.
        offsets: `[groups]`, the row at which each group ends, like `offs` of torch's `grouped_mm`. Groups may be empty,
            and rows after the last one give zeros. Bad offsets raise on a CPU, and trip a device assert on a GPU.
        bias: `[groups, out]`.
    """
    width = check_features(input)
    if input.dim() != 2:
        raise ValueError(f"input must have shape (rows, features), got {tuple(input.shape)}")
    _check_rows("input", input.shape[0])
    _check_weight("weight", weight, "groups, out", width, input)
    check_integers("offsets", offsets, weight.shape[:1], input.device)
    check_operand("bias", bias, weight.shape[:2], input)
    return run_groups(input, weight, offsets, bias, autocast_dtype(input) or input.dtype)
