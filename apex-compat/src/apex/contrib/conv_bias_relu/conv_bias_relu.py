"""Biases and scales are `[1, channels, 1, 1]`, and the padding comes before the stride."""

from torch import Tensor

from torchweld.functional import conv2d


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return conv2d(x, weight, bias.flatten(), stride, padding)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return conv2d(x, weight, bias.flatten(), stride, padding, activation="relu")


def ConvBiasMaskReLU(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    return conv2d(x, weight, bias.flatten(), stride, padding, mask=mask, activation="relu")


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    scale, bias = scale.detach().flatten(), bias.detach().flatten()
    return conv2d(x, weight, bias, stride, padding, scale=scale, activation="relu")
