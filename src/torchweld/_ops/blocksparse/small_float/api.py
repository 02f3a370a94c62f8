"""Simulated small floats, overflow statistics and filters: checks and functions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float
from torchweld._core.portable import is_recording, warn_of_leaving_out
from torchweld._core.random import draw_seed
from torchweld._ops.blocksparse.small_float import autograd, reference
from torchweld._ops.blocksparse.small_float.autograd import Transform

# The fraction bits and the largest exponent that each dtype can hold a simulation of.
_ROOM = {torch.float16: (10, 15), torch.bfloat16: (7, 127), torch.float32: (23, 127), torch.float64: (23, 127)}


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """A small float for `quantize`. It has no infinities: values past its range saturate.

    Attributes:
        exponent_bits: 1 to 8.
        fraction_bits: 0 to 23.
        max_exponent: Of the largest values; `2 ** (exponent_bits - 1) - 1` by default.
        stochastic: Round up with a chance in proportion to the remainder, instead of to nearest with ties away from 0.
        denormals: Without them, all that is below the smallest normal value becomes zero.
        adapt: Choose `max_exponent` for each tensor, from its largest finite magnitude ("max"), or from its magnitudes'
            mean and standard deviation ("deviation").
        headroom: With `adapt`, how far `max_exponent` lies above the exponent that was found.
        deviations: With "deviation", how many standard deviations are added to the mean.
    """

    exponent_bits: int = 4
    fraction_bits: int = 3
    max_exponent: int | None = None
    _: dataclasses.KW_ONLY
    stochastic: bool = False
    denormals: bool = True
    adapt: str | None = None
    headroom: int = 2
    deviations: float = 4.0

    def __post_init__(self) -> None:
        check_choice("adapt", self.adapt, (None, "max", "deviation"))
        for name, low, high in (("exponent_bits", 1, 8), ("fraction_bits", 0, 23), ("max_exponent", -126, 127)):
            if (value := getattr(self, name)) not in range(low, high + 1) and (value, name) != (None, "max_exponent"):
                raise ValueError(f"{name} must be an integer from {low} to {high}, got {value}")


class OverflowStatistics(NamedTuple):
    """What `overflow_statistics` returns: scalars on the input's device.

    Attributes:
        saturated: The share that is past the largest value, or NaN.
        flushed: The share that is under the smallest, but not zero.
        mean: The magnitudes' mean. Here and below, infinities and NaN count as zero.
        deviation: Their standard deviation.
        largest: The largest of them.
    """

    saturated: Tensor
    flushed: Tensor
    mean: Tensor
    deviation: Tensor
    largest: Tensor


def overflow_statistics(input: Tensor, largest: float = 65504.0, smallest: float = 2.0**-24) -> OverflowStatistics:
    """What a range, by default fp16's, would lose of a tensor. It takes one pass, and does not sync.

    Args:
        input: Of any shape.
        largest: The largest magnitude of the range.
        smallest: Its smallest, other than zero.
    """
    check_float("input", input)
    if input.numel() == 0:
        return OverflowStatistics(*input.new_zeros(5, dtype=torch.float64))
    measure = (autograd if use_kernels(input) else reference).measure_values
    over, under, means, squares, peaks = measure(input.detach(), largest * 1.0, smallest * 1.0).double().unbind(1)
    means, lengths = means * peaks, reference.run_lengths(input)
    saturated, flushed, mean = torch.stack([over, under, means * lengths]).sum(1) / input.numel()
    variance = (squares * peaks.square() + lengths * (means - mean).square()).sum() / input.numel()
    return OverflowStatistics(saturated, flushed, mean, variance.sqrt(), peaks.max())


def _round(input: Tensor, format: FloatFormat, seed: Tensor | None) -> Tensor:
    ceiling = _ROOM[input.dtype][1]
    if format.adapt is None:
        top = 2 ** (format.exponent_bits - 1) - 1 if format.max_exponent is None else format.max_exponent
        highest = input.new_full((), min(top, ceiling), dtype=torch.int32)
    else:
        found = overflow_statistics(input)
        size = found.largest if format.adapt == "max" else found.mean + format.deviations * found.deviation
        highest = (size.frexp().exponent + (format.headroom - 1)).clamp(-126, ceiling)
    run = (autograd if use_kernels(input) else reference).quantize_values
    return run(input, highest, seed, 2**format.exponent_bits - 1, format.fraction_bits, format.denormals)


def _treated(input: Tensor, transform: Callable[..., Tensor], forward: Any, backward: Any) -> Tensor:
    """`Transform`, which a tracer sees as its forward with the gradient passed straight through."""
    if not is_recording():
        return Transform.apply(input, transform, forward, backward)
    if backward is not None:
        warn_of_leaving_out("what quantize and filter_gradient do to the gradient")
    if forward is None:
        return input
    return transform(input.detach(), *forward) + (input - input.detach()).nan_to_num(0.0)


def quantize(
    input: Tensor, format: FloatFormat, grad_format: FloatFormat | None = None, *, round_gradient: bool = True
) -> Tensor:
    """Rounds to the values of a small float, in the input's dtype. The gradient passes straight through.

    Args:
        input: Of a dtype with at least the formats' fraction bits.
        format: What the input is rounded to.
        grad_format: What the gradient is rounded to; `format` by default.
        round_gradient: If False, the gradient is left as it is.
    """
    check_float("input", input)
    formats = format, grad_format or format
    for one in formats:
        if not isinstance(one, FloatFormat):
            raise TypeError(f"a format must be a FloatFormat, got {type(one).__name__}")
        if one.fraction_bits > _ROOM[input.dtype][0]:
            raise ValueError(f"{input.dtype} cannot hold {one.fraction_bits} fraction bits; the input must be wider")
    forward, backward = [(one, draw_seed(input.device) if one.stochastic else None) for one in formats]
    return _treated(input, _round, forward, backward if round_gradient else None)


def _filter(input: Tensor, scale: float, limit: float, zero_infs: bool, zero_nans: bool) -> Tensor:
    return (autograd if use_kernels(input) else reference).filter_values(input, scale, limit, zero_infs, zero_nans)


def filter_gradient(
    input: Tensor,
    scale: float = 1.0,
    saturate: float | None = None,
    *,
    zero_infs: bool = False,
    zero_nans: bool = False,
    forward: bool = False,
) -> Tensor:
    """The input, whose gradient has its infinities or NaN zeroed, is scaled, and is then clamped.

    Args:
        input: Of any shape.
        scale: Multiplies the gradient.
        saturate: The largest magnitude that passes.
        zero_infs: Replace infinities with zero.
        zero_nans: Replace NaN with zero.
        forward: Filter the input itself in the same way.
    """
    check_float("input", input)
    if saturate is not None and not saturate > 0:
        raise ValueError(f"saturate must be positive or None, got {saturate}")
    options = scale * 1.0, math.inf if saturate is None else saturate * 1.0, zero_infs, zero_nans
    return _treated(input, _filter, options if forward else None, options)
