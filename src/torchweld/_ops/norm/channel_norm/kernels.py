"""Launches the kernels of norms over channels. `walk.py` explains how they cover a tensor."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.kernels import sum_partials
from torchweld._core.launch import dense
from torchweld._ops.norm.channel_norm.backward_kernels import (
    frozen_backward_kernel,
    frozen_op_name,
    gradient_sums_kernel,
    input_gradient_kernel,
    merge_gradient_sums_kernel,
)
from torchweld._ops.norm.channel_norm.forward_kernels import merge_moments_kernel, moments_kernel, normalize_kernel
from torchweld._ops.norm.channel_norm.walk import op_name, walk_over


def _as_bytes(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else keep.view(torch.int8)


def channel_moments(
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    _groups: int,
    _per_sample: bool,
    momentum: float,
) -> None:
    mean, variance = outputs
    walk = walk_over(input, mean)
    partials = mean.new_empty(size=(walk.rows, 3, walk.width))
    moments_kernel(walk.programs, input, partials, *walk.geometry, MEMBERS=walk.members(mean), **walk.tile)
    running = dense(running_mean), dense(running_var)
    walk.merge(merge_moments_kernel, mean, partials, mean, variance, *running, momentum)
    for given, updated in zip((running_mean, running_var), running, strict=True):
        if given is not None and updated is not None and updated is not given:
            given.copy_(updated)


def channel_apply(
    out: Tensor,
    input: Tensor,
    residual: Tensor | None,
    keep: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: str,
    _out_dtype: torch.dtype,
) -> None:
    walk = walk_over(input, mean)
    tensors = input, walk.alike(residual), _as_bytes(walk.alike(keep)), out
    walk.sweep(normalize_kernel, tensors, (weight, bias, mean, variance), eps, activation)


def channel_reduce(
    outputs: tuple[Any, ...],
    grad_out: Tensor,
    input: Tensor,
    out: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: str,
    *_output_options: Any,
) -> None:
    masked, grad_weight, grad_bias, grad_means = outputs
    walk = walk_over(input, mean)
    partials = input.new_empty(size=(2, walk.rows, walk.width), dtype=torch.float32)
    tensors = walk.alike(grad_out), walk.alike(out), input, masked, partials, walk.rows
    walk.sweep(gradient_sums_kernel, tensors, (weight, bias, mean, variance), eps, activation)
    grads = grad_bias, grad_weight
    if grad_means is not None and mean is not None:
        merged, grads = (grads, (None, None)) if mean.shape == (1, walk.width) else ((None, None), grads)
        walk.merge(merge_gradient_sums_kernel, mean, partials, walk.rows, dense(weight), grad_means, *merged)
    if grads[0] is not None or grads[1] is not None:
        op = op_name(walk.members(mean), variance is not None)
        sum_partials(op, partials, *(partials.new_empty(walk.width) if grad is None else grad for grad in grads))


def channel_gradient(
    grad_input: Tensor,
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    grad_means: Tensor | None,
    eps: float,
    activation: str,
) -> None:
    walk = walk_over(input, mean)
    statistics = 0 if grad_means is None else grad_means.numel() // 2
    tensors = walk.alike(grad_out), input, grad_input, grad_means, statistics
    walk.sweep(input_gradient_kernel, tensors, (weight, bias, mean, variance), eps, activation)


def channel_frozen_backward(
    outputs: tuple[Any, ...],
    grad_out: Tensor,
    out: Tensor | None,
    keep: Tensor | None,
    weight: Tensor | None,
    variance: Tensor | None,
    eps: float,
    *_output_options: Any,
) -> None:
    grad_input, masked, grad_bias = outputs
    walk = walk_over(grad_out if out is None else out, None)
    sums = None if grad_bias is None else grad_out.new_empty(1, walk.rows, walk.width, dtype=torch.float32)
    frozen_backward_kernel(
        walk.programs, walk.alike(grad_out), out, _as_bytes(walk.alike(keep)), grad_input, masked, sums,
        dense(weight), dense(variance), eps, *walk.geometry, **walk.tile,
    )  # fmt: skip
    if sums is not None:
        sum_partials(frozen_op_name(variance), sums, grad_bias)
