"""The segmented layer norm's kernel for features that come first. Those that come last go to the norm's kernels.

A program takes one segment of 16 samples, and passes over it twice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load, sum_partials
from torchweld._core.launch import Kernel, cdiv, dense, next_power_of_2
from torchweld._ops.norm.channel_norm.walk import load_optional
from torchweld._ops.norm.layer_norm.kernels import norm_backward, norm_forward

_SAMPLES = tl.constexpr(16)


@triton.jit
def _tile(
    start: tl.tensor,
    sample: tl.tensor,
    stride: tl.tensor,
    SEGMENTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """Offsets and their mask, and features and theirs. `stride` is the samples' count, with its alignment."""
    lane = start + tl.arange(0, BLOCK)[None, :]
    feature = (tl.program_id(0) % SEGMENTS).to(tl.int64) * SIZE + lane
    return feature * stride + sample, (sample < stride) & (lane < SIZE), feature, lane < SIZE


@triton.jit
def _upstream(
    grad_out: tl.tensor, x_hat: tl.tensor, weight: tl.tensor, bias: tl.tensor, tile: tl.tuple, RELU: tl.constexpr
) -> tuple:
    """The gradient before the ReLU, and that times the weight."""
    offset, mask, feature, real = tile
    grad, gamma = load(grad_out + offset, mask), load_optional(weight, feature, real, 1.0)
    if RELU:
        grad = tl.where(x_hat * gamma + load_optional(bias, feature, real, 0.0) <= 0, 0.0, grad)
    return grad, grad * gamma


@Kernel.named(lambda grad_out: f"segment_layer_norm_{'forward' if grad_out is None else 'backward'}_kernel")
def segment_layer_norm_kernel(
    out: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_out: tl.tensor,
    stride: tl.tensor,
    eps: tl.float32,
    samples: tl.int64,
    RELU: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalizes features that come first, with no transpose: each load takes 16 adjacent samples.

    With `grad_out`, `out` is the input's gradient, and `partials` take the weight's and the bias's.
    """
    band = (tl.program_id(0) // SEGMENTS).to(tl.int64)
    sample = band * _SAMPLES + tl.arange(0, _SAMPLES)[:, None]
    at, live = statistics + (sample * SEGMENTS + tl.program_id(0) % SEGMENTS) * 3, sample < samples
    if grad_out is None:
        # Sums are taken about the first tile's mean, so that a large common offset does not cancel in the variance.
        tile = _tile(0, sample, stride, SEGMENTS, SIZE, BLOCK)
        pivot = tl.sum(load(input + tile[0], tile[1]), 1, keep_dims=True) / min(SIZE, BLOCK)
    else:
        pivot, mean, rstd = load(at, live), load(at + 1, live), load(at + 2, live)
    firsts, seconds = tl.zeros((_SAMPLES, BLOCK), tl.float32), tl.zeros((_SAMPLES, BLOCK), tl.float32)
    for start in range(0, SIZE, BLOCK):
        tile = _tile(start, sample, stride, SEGMENTS, SIZE, BLOCK)
        x = tl.where(tile[1], load(input + tile[0], tile[1]) - pivot, 0.0)
        term = x
        if grad_out is not None:
            x = (x - mean) * rstd
            term = _upstream(grad_out, x, weight, bias, tile, RELU)[1]
        firsts, seconds = firsts + term, seconds + term * x
    first, second = tl.sum(firsts, 1, keep_dims=True) / SIZE, tl.sum(seconds, 1, keep_dims=True) / SIZE
    if grad_out is None:
        mean, rstd = first, 1.0 / tl.sqrt_rn(tl.maximum(second - first * first, 0.0) + eps)
        tl.store(at, pivot, mask=live)
        tl.store(at + 1, mean, mask=live)
        tl.store(at + 2, rstd, mask=live)
    for start in range(0, SIZE, BLOCK):
        tile = _tile(start, sample, stride, SEGMENTS, SIZE, BLOCK)
        x_hat = (load(input + tile[0], tile[1]) - pivot - mean) * rstd
        if grad_out is None:
            result = x_hat * load_optional(weight, tile[2], tile[3], 1.0) + load_optional(bias, tile[2], tile[3], 0.0)
            if RELU:
                result = tl.where(result <= 0, 0.0, result)
        else:
            grad, weighted = _upstream(grad_out, x_hat, weight, bias, tile, RELU)
            result, row = (weighted - first - x_hat * second) * rstd, partials + band * (SEGMENTS * SIZE) + tile[2]
            tl.store(row, tl.sum(grad * x_hat, 0, keep_dims=True), mask=tile[3])
            tl.store(row + tl.num_programs(0).to(tl.int64) * SIZE, tl.sum(grad, 0, keep_dims=True), mask=tile[3])
        tl.store(out + tile[0], result, mask=tile[1])


def _launch(out: Tensor, tensors: tuple[Any, ...], segments: int, eps: float, relu: bool) -> None:
    samples, size = out.shape[1], len(out) // segments
    segment_layer_norm_kernel(
        cdiv(samples, _SAMPLES.value) * segments, out, *map(dense, tensors), samples, eps, samples,
        RELU=relu, SEGMENTS=segments, SIZE=size, BLOCK=min(max(next_power_of_2(size), 16), 256), num_warps=8,
    )  # fmt: skip


def _as_segments(tensor: Tensor, segments: int) -> Tensor:
    return tensor.unflatten(1, (segments, -1))


def segment_norm_forward(
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    first: bool,
    segments: int,
    eps: float,
    relu: bool,
) -> None:
    out, statistics = outputs
    if first:
        _launch(out, (statistics, None, input, weight, bias, None), segments, eps, relu)
        return
    norm_forward(
        (out, None, statistics, None), _as_segments(input, segments), input_bias=None, residual=None, weight=weight,
        bias=bias, seed=None, dims=1, eps=eps, center=True, p=0.0, unit_offset=False, segments=segments, relu=relu,
    )  # fmt: skip


def segment_norm_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    first: bool,
    segments: int,
    eps: float,
    relu: bool,
) -> None:
    grad_input, grad_weight, grad_bias = outputs
    if first:
        partials = input.new_empty(2, cdiv(len(statistics), _SAMPLES.value), len(grad_weight), dtype=torch.float32)
        _launch(grad_input, (statistics, partials, input, weight, bias, grad_out), segments, eps, relu)
        sum_partials("segment_layer_norm", partials, grad_weight, grad_bias)
        return
    norm_backward(
        (grad_input, None, None, grad_weight, grad_bias), _as_segments(grad_out, segments),
        _as_segments(input, segments), statistics, grad_sum=None, grad_copy=None, weight=weight, bias=bias, seed=None,
        dims=1, center=True, p=0.0, saved_is_output=False, unit_offset=False, segments=segments, relu=relu,
    )  # fmt: skip
