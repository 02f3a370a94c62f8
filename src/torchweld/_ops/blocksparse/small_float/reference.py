"""Simulated small floats in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import RANDOM_VALUES, random_bits

RUN = 1024  # Elements to a program, and to a row of partial statistics.


def uniform(seed: Tensor, like: Tensor) -> Tensor:
    """For each element, a value strictly between 0 and 1."""
    return (random_bits(seed, 1, like.numel()).view(like.shape).to(like.dtype) + 0.5) / RANDOM_VALUES


def _two_to(exponent: Tensor) -> Tensor:
    return exponent.double().exp2()


def quantize_values(
    input: Tensor, highest: Tensor, seed: Tensor | None, exponents: int, fraction: int, denormals: bool
) -> Tensor:
    """`highest` is the largest exponent, and `exponents` counts those of normal numbers."""
    lowest = (highest - exponents + 1).clamp(min=-126)
    size = input.double().abs().minimum(_two_to(highest) * (2 - 0.5**fraction))
    last_place = _two_to((size.frexp().exponent - 1).maximum(lowest) - fraction)
    places = size / last_place
    result = (places.floor() + (places.frac() >= (0.5 if seed is None else uniform(seed, size)))) * last_place
    if not denormals:
        result = result.masked_fill(size < _two_to(lowest), 0.0)
    return result.copysign(input).to(input.dtype)


def run_lengths(input: Tensor) -> Tensor:
    lengths = torch.full(((input.numel() + RUN - 1) // RUN,), RUN, device=input.device)
    lengths[-1:].fill_((input.numel() - 1) % RUN + 1)
    return lengths


def measure_values(input: Tensor, largest: float, smallest: float) -> Tensor:
    """Five figures for each run.

    They are the counts over and under the range, the mean and the summed squared deviations of the finite magnitudes
    divided by their peak, and that peak.
    """
    size = F.pad(upcast(input).flatten().abs(), (0, -input.numel() % RUN)).view(-1, RUN)
    finite = size.nan_to_num(0.0, 0.0)
    relative = finite / finite.amax(1, keepdim=True).clamp(min=1e-37)
    lengths = run_lengths(input)[:, None]
    mean = relative.sum(1, keepdim=True) / lengths
    centered = (relative - mean).where(torch.arange(RUN, device=input.device) < lengths, 0.0)
    terms = ~(size <= largest), (size > 0) & (size < smallest), mean, centered.square()
    return torch.stack([*(term.sum(1, dtype=size.dtype) for term in terms), finite.amax(1)], 1)


def filter_values(input: Tensor, scale: float, limit: float, zero_infs: bool, zero_nans: bool) -> Tensor:
    x = upcast(input).masked_fill(input.isinf(), 0.0) if zero_infs else upcast(input)
    x = x.masked_fill(input.isnan(), 0.0) if zero_nans else x
    return (x * scale).clamp(-limit, limit).to(input.dtype)
