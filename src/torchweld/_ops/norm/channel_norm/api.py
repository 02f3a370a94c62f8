"""Batch norm, group norm and the per-channel affine map: checks, functions and modules."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_float_dtype, check_operand
from torchweld._core.library import distinct
from torchweld._core.portable import as_method, is_recording, keyword_only, recorded_as
from torchweld._core.precision import autocast_dtype
from torchweld._ops.norm.channel_norm import portable, reference
from torchweld._ops.norm.channel_norm.autograd import ChannelNorm, Form, FrozenNorm, channel_moments, gapless
from torchweld._ops.norm.channel_norm.conversion import ConversionWarning


def _check(input: Tensor, eps: float, activation: str, **per_channel: Tensor | None) -> None:
    check_float("input", input)
    if input.dim() < 2 or input.shape[1] == 0:
        raise ValueError(f"input must be [batch, channels, ...] with some channels, got shape {tuple(input.shape)}")
    for name, tensor in per_channel.items():
        check_operand(name, tensor, input.shape[1:2], input)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    check_choice("activation", activation, ACTIVATIONS)


def _check_residual(residual: Tensor | None, input: Tensor, activation: str) -> None:
    if residual is not None:
        check_operand("residual", residual, input.shape, input)
        check_choice("with a residual, activation", activation, ("relu", "identity"))
        if residual.dtype != input.dtype:
            raise TypeError(f"residual must be {input.dtype} like the input, got {residual.dtype}")


def check_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    residual: Tensor | None,
    activation: str,
) -> list[Tensor]:
    """Returns the running mean and variance, or nothing."""
    _check(input, eps, activation, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    _check_residual(residual, input, activation)
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError("running_mean and running_var must both be given, or in training neither")
    if any(tensor.requires_grad for tensor in running):
        raise ValueError("running_mean and running_var must not require a gradient")
    return running


def _on_kernels(input: Tensor) -> bool:
    return input.numel() > 0 and use_kernels(input)


def affine(input: Tensor, residual: Tensor | None, *per_channel: Any, form: Form, keep: Tensor | None = None) -> Tensor:
    """`per_channel` are the weight, the bias, the mean and the variance. `keep` goes only with a frozen scale."""
    weight, bias, mean, variance = per_channel
    if not _on_kernels(input):
        return reference.apply(input, residual, keep, weight, bias, mean, variance, *form[:3])
    learns_scale = form.own_statistics or (weight is not None and weight.requires_grad)
    if learns_scale or form.activation not in ("relu", "identity"):
        return ChannelNorm.apply(*distinct(input, residual, *per_channel), form)
    return FrozenNorm.apply(*distinct(input, residual, *per_channel), keep, form)


@recorded_as(portable.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, in the input's dtype and layout.

    Args:
        residual: Of the input's shape and dtype. With it, the activation is "relu" or "identity".
        activation: One of `bias_activation`'s.
    """
    running = check_batch_norm(input, running_mean, running_var, weight, bias, training, eps, residual, activation)
    count = input.numel() // input.shape[1]
    if training and count == 1:
        raise ValueError(f"in training there must be more than 1 value per channel, got shape {tuple(input.shape)}")

    input = gapless(input)
    if not training:
        mean, variance = running[0][None], running[1][None]
    elif _on_kernels(input):
        mean, variance = channel_moments(input.detach(), running_mean, running_var, input.shape[1], False, momentum)
    else:
        mean, variance = reference.moments(input, input.shape[1], False)
        if count == 0:
            mean, variance = torch.zeros_like(mean), torch.ones_like(variance)
        elif running:
            reference.track(running[0], running[1], mean, variance, momentum, count)
    return affine(input, residual, weight, bias, mean, variance, form=Form(eps, activation, input.dtype, training))


@recorded_as(portable.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str = "identity",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(...))`, in the input's layout.

    Args:
        activation: One of `bias_activation`'s.
        out_dtype: The output's dtype. By default torch's: the input's, or fp32 under GPU autocast.
    """
    _check(input, eps, activation, weight=weight, bias=bias)
    if num_groups <= 0 or input.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the {input.shape[1]} channels, got {num_groups}")
    if out_dtype is None:
        out_dtype = torch.float32 if input.is_cuda and autocast_dtype(input) is not None else input.dtype
    check_float_dtype("out_dtype", out_dtype)
    input = gapless(input)
    if _on_kernels(input):
        moments = channel_moments(input.detach(), None, None, num_groups, True, 0.0)
    else:
        moments = reference.moments(input, num_groups, True)
    return affine(input, None, weight, bias, *moments, form=Form(eps, activation, out_dtype, True))


@recorded_as(portable.channel_affine)
def channel_affine(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, *, activation: str = "identity"
) -> Tensor:
    """`activation(input * weight + bias)`, with one weight and bias for each channel.

    Args:
        input: `[batch, channels, ...]`. The result has its dtype and layout.
        weight: `[channels]`, or None.
        bias: `[channels]`, or None.
        activation: One of `bias_activation`'s.
    """
    _check(input, 0.0, activation, weight=weight, bias=bias)
    return affine(gapless(input), None, weight, bias, None, None, form=Form(0.0, activation, input.dtype, False))


class Activated(torch.nn.Module):
    """Gives the layer that follows it in the bases an `activation` keyword."""

    _activations: Collection[str] = ACTIVATIONS
    qconfig = ConversionWarning()

    def __init__(self, *args: Any, activation: str = "identity", **kwargs: Any) -> None:
        check_choice("activation", activation, self._activations)
        super().__init__(*args, **kwargs)
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


def run_batch_norm(
    norm: Any, input: Tensor, residual: Tensor | None, activation: str, function: Callable[..., Tensor] = batch_norm
) -> Tensor:
    """The forward of any of torch's batch norm modules."""
    if function is batch_norm and is_recording():
        return portable.run_batch_norm(norm, input, residual, activation)
    norm._check_input_dim(input)
    frozen = norm.training and not norm.track_running_stats
    mean, variance = (None, None) if frozen else (norm.running_mean, norm.running_var)
    seen = norm.num_batches_tracked if norm.training and not frozen else None
    momentum = norm.momentum
    if momentum is None:  # A plain average of all the batches. As in torch, reading the count syncs.
        momentum = 0.0 if seen is None else 1 / (int(seen) + 1)
    out = function(
        input, mean, variance, norm.weight, norm.bias, norm.training or mean is None, momentum, norm.eps,
        residual=residual, activation=activation,
    )  # fmt: skip
    if seen is not None:
        seen.add_(1)
    return out


class _BatchNorm(Activated):
    _portable = as_method(portable.run_batch_norm, "_portable")

    @keyword_only("residual")
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._portable(input, residual, self.activation)
        return run_batch_norm(self, input, residual, self.activation)


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` on `batch_norm`, with torch's arguments and state.

    `norm(input, residual=residual)` adds the residual before the activation.

    Args:
        activation: One of `bias_activation`'s. With a residual, "relu" or "identity".
    """


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d` on `batch_norm`, with torch's arguments and state.

    `norm(input, residual=residual)` adds the residual before the activation.

    Args:
        activation: One of `bias_activation`'s. With a residual, "relu" or "identity".
    """


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d` on `batch_norm`, with torch's arguments and state.

    `norm(input, residual=residual)` adds the residual before the activation.

    Args:
        activation: One of `bias_activation`'s. With a residual, "relu" or "identity".
    """


class GroupNorm(Activated, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `group_norm`, with torch's arguments and state.

    Args:
        activation: One of `bias_activation`'s.
    """

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, activation=self.activation)


class FrozenBatchNorm2d(torch.nn.Module):
    """`torchvision.ops.FrozenBatchNorm2d` on `batch_norm`: the weight, the bias and the statistics are all buffers.

    It loads an ordinary batch norm's state too. `norm(input, residual=residual)` adds the residual before the
    activation.

    Args:
        num_features: The channels.
        eps: Added to the variance.
        activation: One of `bias_activation`'s. With a residual, "relu" or "identity".
        device: Where the buffers are made.
        dtype: The buffers' dtype.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        activation: str = "identity",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__()
        self.eps, self.activation = eps, activation
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((num_features,), value, device=device, dtype=dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        state_dict.pop(prefix + "num_batches_tracked", None)  # So that an ordinary batch norm's state loads.
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    @keyword_only("residual")
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps * 1.0,
            residual=residual, activation=self.activation,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, activation={self.activation!r}"
