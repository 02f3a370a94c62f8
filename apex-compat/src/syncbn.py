"""The stages of synchronized batch norm. A `_c_last` twin takes tensors whose last dimension is channels."""

from typing import Any

import torch
from torch import Tensor

from torchweld._interop import (
    channel_gradient,
    channel_moments,
    channel_reduce,
    check_operand,
    gapless,
    reference_moments,
    upcast,
    use_kernels,
)
from torchweld.functional import batch_norm

_Sums = tuple[Tensor, Tensor, Tensor, Tensor]


def _on_kernels(input: Tensor, grad: Tensor | None = None, *per_channel: Tensor | None) -> bool:
    check_operand("grad_output", grad, input.shape, input)
    for tensor in per_channel:
        check_operand("each statistic and weight", tensor, input.shape[1:2], input)
    return input.numel() > 0 and use_kernels(input)


def _spread(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.dim() - 2))


def _first(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.movedim(-1, 1)


@torch.no_grad()
def welford_mean_var(input: Tensor) -> tuple[Tensor, Tensor]:
    """The variance is the biased one."""
    if _on_kernels(input):
        mean, variance = channel_moments(gapless(input), None, None, input.shape[1], False, 0.0)
    else:
        mean, variance = reference_moments(input, input.shape[1], False)
    return mean[0], variance[0]


@torch.no_grad()
def welford_parallel(means: Tensor, variances: Tensor, counts: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """From each rank's row: the mean, the unbiased variance and the inverse deviation over them all."""
    counts = counts.to(means).reshape(-1, 1)
    total = counts.sum()
    mean = (counts * means).sum(0) / total
    squares = (counts * (variances + (means - mean).square())).sum(0)
    return mean, squares / (total - 1), (squares / total + eps).rsqrt()


@torch.no_grad()
def batchnorm_forward(
    input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None, **epilogue: Any
) -> Tensor:
    return batch_norm(input, mean.detach(), inv_std**-2, weight, shift, eps=0.0, **epilogue)


@torch.no_grad()
def reduce_bn(grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> _Sums:
    """The sums of the gradient and of its product with `input - mean`, then the weight's and the bias's gradients."""
    sums: Any
    if _on_kernels(input, grad_output, mean, inv_std, weight):
        sums = channel_reduce(
            grad_output, gapless(input), mean=mean[None], variance=inv_std[None] ** -2, eps=0.0,
            weight_dtype=torch.float32, bias_dtype=torch.float32,
        )[1:3]  # fmt: skip
    else:
        grad, axes = upcast(grad_output), [0, *range(2, input.dim())]
        sums = (grad * (input - _spread(mean, input))).sum(axes) * inv_std, grad.sum(axes)
    grads = [total[:0] if weight is None else total.to(weight.dtype, copy=True) for total in sums]
    return sums[1], sums[0] / inv_std, grads[0], grads[1]


@torch.no_grad()
def batchnorm_backward(
    grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, sum_dy: Tensor,
    sum_dy_xmu: Tensor, count: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """With no counts, as at first, the two sums are means already."""
    on_kernels = _on_kernels(input, grad_output, mean, inv_std, weight, sum_dy, sum_dy_xmu)
    means = torch.stack([sum_dy, sum_dy_xmu * inv_std]) / (1 if count is None else count.sum())
    means = means if weight is None else means * weight
    if on_kernels:
        return channel_gradient(
            grad_output, gapless(input), weight=weight, mean=mean[None], variance=inv_std[None] ** -2,
            grad_means=means[:, None].float(), eps=0.0,
        )  # fmt: skip
    grad = upcast(grad_output) if weight is None else upcast(grad_output) * _spread(weight, input)
    unit = (input - _spread(mean, input)) * _spread(inv_std, input)
    grad = grad - _spread(means[0], input) - unit * _spread(means[1], input)
    return (grad * _spread(inv_std, input)).to(input.dtype)


def welford_mean_var_c_last(input: Tensor) -> tuple[Tensor, Tensor]:
    return welford_mean_var(_first(input))


def batchnorm_forward_c_last(
    input: Tensor, z: Tensor | None, mean: Tensor, inv_std: Tensor, weight: Tensor | None, shift: Tensor | None,
    fuse_relu: bool,
) -> Tensor:  # fmt: skip
    epilogue = {"residual": _first(z), "activation": "relu" if fuse_relu else "identity"}
    return batchnorm_forward(_first(input), mean, inv_std, weight, shift, **epilogue).movedim(1, -1)


def reduce_bn_c_last(grad_output: Tensor, input: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None) -> _Sums:
    return reduce_bn(_first(grad_output), _first(input), mean, inv_std, weight)


def batchnorm_backward_c_last(grad_output: Tensor, input: Tensor, *per_channel: Any) -> Tensor:
    return batchnorm_backward(_first(grad_output), _first(input), *per_channel).movedim(1, -1)


@torch.no_grad()
def relu_bw_c_last(
    grad_output: Tensor, input: Tensor, z: Tensor | None, mean: Tensor, inv_std: Tensor, weight: Tensor | None,
    shift: Tensor | None,
) -> Tensor:  # fmt: skip
    out = batchnorm_forward_c_last(input, z, mean, inv_std, weight, shift, False)
    return torch.ops.aten.threshold_backward(grad_output, out, 0)
