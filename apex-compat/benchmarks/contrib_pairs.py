"""The pairs for `apex.contrib`'s layers of vision and speech, packed attention and gathering."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from pairs import Pair, Sizes, both_ways, input_gradient
from torch import Tensor

import focal_loss_cuda
from apex.contrib.bottleneck import Bottleneck
from apex.contrib.conv_bias_relu import ConvBiasReLU
from apex.contrib.fmha import FMHAFun
from apex.contrib.focal_loss.focal_loss import focal_loss
from apex.contrib.group_norm import GroupNorm
from apex.contrib.groupbn import BatchNorm2d_NHWC
from apex.contrib.index_mul_2d import index_mul_2d
from apex.contrib.transducer import TransducerJoint, TransducerLoss
from torchweld import functional, nn


def _lengths(sizes: Sizes, batch: int, longest: int) -> Tensor:
    return sizes.integers(longest // 2, longest + 1, batch).int()


def joint(sizes: Sizes) -> Pair:
    f, g, grad = sizes.random(32, 256, 512), sizes.random(32, 96, 512), sizes.random(32, 256, 96, 512)
    lengths = [_lengths(sizes, *states.shape[:2]) for states in (f, g)]
    adapter, native = TransducerJoint(relu=True), nn.TransducerJoint(activation="relu")
    return both_ways(lambda *x: adapter(*x, *lengths), (f, g), grad), both_ways(
        lambda *x: native(*x, *lengths), (f, g), grad
    )


def transducer_loss(sizes: Sizes) -> Pair:
    x, grad = sizes.random(16, 256, 96, 1024), sizes.random(16)
    batch, frames, columns, classes = x.shape
    labels = sizes.integers(1, classes, batch, columns - 1).int()
    rest = labels, _lengths(sizes, batch, frames), _lengths(sizes, batch, columns - 1), 0
    native = both_ways(lambda x: functional.rnnt_loss(x, *rest, reduction="none"), [x], grad)
    loss = TransducerLoss()
    return both_ways(lambda x: loss(x, *rest), [x], grad), native


def focal(extension: bool, padded: int, sizes: Sizes) -> Pair:
    """torchweld's call reads the padded columns too, which are so low that they add nothing."""
    x, grad = sizes.random(16, 120087, 264), torch.ones((), device=sizes.device)
    real, positives = x.shape[2] - padded, torch.full((1,), 4.0, device=sizes.device)
    x.detach()[..., real:] = -100.0
    labels = sizes.integers(-2, real, *x.shape[:2])
    options: dict[str, Any] = {"reduction": "sum", "ignore_index": -2, "out_dtype": torch.float32}
    native = both_ways(lambda x: functional.sigmoid_focal_loss(x, labels, **options) / positives[0], [x], grad)
    rest, cuda = (labels, positives, real, 0.25, 2.0, 0.0), focal_loss_cuda
    if extension:
        return lambda: (cuda.backward(grad, cuda.forward(x, *rest)[1], positives),), native
    return both_ways(lambda x: focal_loss(x, *rest), [x], grad), native


def _in_both_layouts(sizes: Sizes, adapter: torch.nn.Module, native: torch.nn.Module, x: Tensor) -> Pair:
    """The adapter's shapes end in channels."""
    grad = torch.randn_like(x)
    return (
        input_gradient(sizes, adapter, lambda x: adapter(x.movedim(1, -1)).movedim(-1, 1), x, grad),
        input_gradient(sizes, native, native, x, grad),
    )


def bottleneck(sizes: Sizes) -> Pair:
    x = sizes.image(16, 256, 200, 304)
    widths = x.shape[1], x.shape[1] // 4, x.shape[1]
    adapter, native = Bottleneck(*widths, use_cudnn=True, explicit_nhwc=True), nn.FrozenBottleneck(*widths, eps=0.0)
    for own, other in zip(native.parameters(), adapter.parameters(), strict=True):
        own.data = other.data.movedim(-1, 1)
    return _in_both_layouts(sizes, adapter, native, x)


def batch_norm(sizes: Sizes) -> Pair:
    x = sizes.image(256, 256, 56, 56)
    return _in_both_layouts(sizes, BatchNorm2d_NHWC(x.shape[1], True), nn.BatchNorm2d(x.shape[1], activation="relu"), x)


def group_norm(sizes: Sizes) -> Pair:
    x, grad = (sizes.image(64, 320, 64, 64) for _ in range(2))
    shape = 4 if sizes.small else 32, x.shape[1]
    adapter, native = GroupNorm(*shape, act="swish"), nn.GroupNorm(*shape, activation="silu")
    return input_gradient(sizes, adapter, adapter, x, grad), input_gradient(sizes, native, native, x, grad)


def conv_bias_relu(sizes: Sizes) -> Pair:
    x, grad = (sizes.image(64, 256, 56, 56) for _ in range(2))
    inputs = x, sizes.image(256, 256, 3, 3), sizes.random(256)
    return (
        both_ways(lambda x, weight, bias: ConvBiasReLU(x, weight, bias.view(1, -1, 1, 1), 1, 1), inputs, grad),
        both_ways(functools.partial(functional.conv2d, padding=1, activation="relu"), inputs, grad),
    )


def packed_attention(sizes: Sizes) -> Pair:
    """Both sides start from one packed tensor, as a projection gives it."""
    qkv, grad = sizes.random(32768, 3, 16, 64), sizes.random(32768, 16, 64)
    longest, p = (4, 0.0) if sizes.small else (512, 0.1)
    bounds = torch.arange(0, len(qkv) + 1, longest, dtype=torch.int32, device=sizes.device)
    bounds[1::2] -= longest // 4
    attend: Any = functional.varlen_attention
    return (
        both_ways(lambda qkv: FMHAFun.apply(qkv, bounds, p, 2 * longest, True), [qkv], grad),
        both_ways(lambda qkv: attend(*qkv.unbind(1), bounds, dropout_p=p), [qkv], grad),
    )


def index_mul(sizes: Sizes) -> Pair:
    inputs, grad = (sizes.random(65536, 128), sizes.random(2**21, 128)), sizes.random(2**21, 128)
    index = sizes.integers(0, len(inputs[0]), len(grad))
    return (
        both_ways(functools.partial(index_mul_2d, idx1=index), inputs, grad),
        both_ways(functools.partial(functional.index_mul_2d, index=index), inputs, grad),
    )


CASES: dict[str, Callable[[Sizes], Pair]] = {
    "TransducerJoint": joint,
    "TransducerLoss": transducer_loss,
    "focal_loss": functools.partial(focal, False, 0),
    "focal_loss_padded": functools.partial(focal, False, 5),
    "focal_loss_cuda": functools.partial(focal, True, 0),
    "Bottleneck": bottleneck,
    "BatchNorm2d_NHWC": batch_norm,
    "GroupNorm": group_norm,
    "ConvBiasReLU": conv_bias_relu,
    "FMHAFun": packed_attention,
    "index_mul_2d": index_mul,
}
