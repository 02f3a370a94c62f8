"""Norms over channels for tracers, TorchScript and exporters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import activate, like, optional_like, recordable
from torchweld._ops.norm.layer_norm.portable import norm_input, norm_output


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    if eps > 0:
        out = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    else:  # The function refuses what its op allows.
        out = torch.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, False)
    return activate(out if residual is None else out + residual, activation)


@recordable
def _count_batch(input: Tensor, seen: Tensor, momentum: float | None) -> float:
    """The momentum of this batch. Asking about the input also makes torch.fx record the count."""
    if input.dim() < 2:
        raise ValueError("input must be [batch, channels, ...]")
    seen.add_(1)
    return 1.0 / float(seen) if momentum is None else momentum


_batch_norm = recordable(batch_norm)


def run_batch_norm(self: Any, input: Tensor, residual: Tensor | None, activation: str) -> Tensor:
    """The forward of any of torch's batch norm modules, which TorchScript compiles as a method."""
    momentum, seen, reads = 0.0, self.num_batches_tracked, self.track_running_stats or not self.training
    if seen is not None and self.training and reads:
        momentum = _count_batch(input, seen, self.momentum)
    mean, variance = self.running_mean if reads else None, self.running_var if reads else None
    training = self.training or mean is None
    return _batch_norm(
        input, mean, variance, self.weight, self.bias, training, momentum, self.eps, residual, activation
    )


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "identity",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    values = norm_input(input, weight, bias, out_dtype)
    out = F.group_norm(values, num_groups, optional_like(weight, values), optional_like(bias, values), eps)
    return norm_output(activate(out, activation), input, out_dtype)


def per_channel(values: Tensor, axes_after: int) -> Tensor:
    return values.reshape([-1] + [1] * axes_after)


def channel_affine(input: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str = "identity") -> Tensor:
    if input.dim() < 2:
        raise ValueError("input must be [batch, channels, ...]")
    out = input if weight is None else input * per_channel(weight, input.dim() - 2)
    out = out if bias is None else out + per_channel(bias, input.dim() - 2)
    return like(activate(out, activation), input)
