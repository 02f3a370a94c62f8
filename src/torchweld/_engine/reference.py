"""Sweeps in plain torch, one tensor at a time. They take any device, layout and dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import random_bits
from torchweld._engine.quantization import dequantize, quantize
from torchweld._engine.rule import Flags, Sweep, preprocess_gradient, record_type

_SMALLEST_NORMAL_HALF = 2.0**-14


def column(tensors: Sequence[Tensor], sizes: Sequence[int] | None = None) -> Sequence[Tensor]:
    return [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in tensors]


def places(rows: Sequence[int], identities: Sequence[int], device: torch.device) -> tuple[Sequence[int], Sequence[int]]:
    return rows, identities


def truncate(x: Tensor, carry: Tensor | int, dtype: torch.dtype) -> Tensor:
    """Adds `carry` / 65536 of the last place to the magnitude, and cuts off the rest."""
    if dtype == torch.bfloat16:
        cut = ((x.view(torch.int32) + carry) & -65536).view(torch.float32)
    else:
        lift = torch.where(x.abs() < _SMALLEST_NORMAL_HALF, torch.where(x < 0, -1, 1) * _SMALLEST_NORMAL_HALF, 0.0)
        cut = (((x + lift).view(torch.int32) + (carry >> 3)) & -8192).view(torch.float32) - lift
    return torch.where(x.isnan(), x, cut).to(dtype)


def round_to(x: Tensor, dtype: torch.dtype, seed: Tensor | None, stream: int) -> Tensor:
    if seed is None or dtype.itemsize != 2:
        return x.to(dtype)
    return truncate(x.float(), random_bits(seed, 1, x.numel(), stream).int().reshape(x.shape), dtype)


def join_weight(weight: Tensor, low_bits: Tensor | None, precision: str | None) -> Tensor:
    """The fp32 weight. Where the 16-bit weight was changed from outside, that change wins."""
    wide = upcast(weight)
    if low_bits is None:
        return wide
    if precision == "master":
        return torch.where(low_bits.to(weight.dtype) == weight, low_bits, wide)
    joined = (wide.view(torch.int32) + low_bits).view(torch.float32)
    return torch.where(joined.isnan(), wide, joined)


def _gradient(grad: Tensor, flags: Flags, unscale: Tensor | None, clip: Tensor | None) -> Tensor:
    return preprocess_gradient(upcast(grad), 1 if unscale is None else unscale, 1 if clip is None else clip, flags)


def _apply_rule(sweep: Sweep, index: int) -> Tensor | None:
    flags, weight = sweep.flags, sweep.target[index]
    row, identity = sweep.places[0][index], sweep.places[1][index]
    low_bits = None if sweep.low_bits is None else sweep.low_bits[index]
    p = join_weight(weight, low_bits, flags.precision)
    g = _gradient(sweep.grad[index], flags, sweep.unscale, sweep.clip).reshape(p.shape)
    mask = None if sweep.mask is None else sweep.mask[index]
    if mask is not None:
        p, g = p.where(mask, 0.0), g.where(mask, 0.0)
    stored, scales = [part[index] for part in sweep.state], [part[index] for part in sweep.scales]
    state = list(map(dequantize, stored, scales) if scales else map(upcast, stored))
    for source, spans, periods in sweep.spread:
        element = torch.arange(p.numel(), device=p.device).view(p.shape)
        period = periods[index] if periods else 1
        state.append(source[index].flatten()[element // spans[index] * period + element % period])
    t = [part[index].reshape(()).to(p.dtype) for part in sweep.scalars]
    t += [] if sweep.sums is None else sweep.sums[index].unbind()
    h = record_type(sweep.names)(*(() if sweep.numbers is None else sweep.numbers[row]))

    result, new_state = sweep.rule(p, g, tuple(state), tuple(t), h, flags)

    if mask is not None and not sweep.terms:
        result = result.where(mask, 0.0)
    seed = t[0].long() + (identity << 32) if flags.stochastic_state and sweep.scalars else None
    writes: list[tuple[Tensor, Tensor]] = []
    for which, (place, moment) in enumerate(zip(stored, new_state, strict=False)):
        if scales:
            writes += zip((place, scales[which]), quantize(moment, place, seed, which), strict=True)
        else:
            writes.append((place, round_to(moment, place.dtype, seed, 1 + which)))
    totals = None
    if sweep.terms:
        totals = torch.stack([terms.max() if sweep.largest and terms.numel() else terms.sum() for terms in result])
    elif low_bits is None:
        writes.append((weight, round_to(result, weight.dtype, seed if flags.precision else None, 0)))
    elif flags.precision == "master":
        writes += [(weight, result.to(weight.dtype)), (low_bits, result)]
    else:
        writes += [(weight, truncate(result, 0x8000, weight.dtype)), (low_bits, result.view(torch.int32).short())]
    for destination, values in writes:
        destination.copy_(values if sweep.skip is None else torch.where(sweep.skip != 0, destination, values))
    return totals if totals is None or sweep.skip is None else torch.where(sweep.skip != 0, 0.0, totals)


def run(sweep: Sweep) -> Tensor | None:
    totals = [_apply_rule(sweep, index) for index in range(len(sweep.target))]
    return torch.stack([total for total in totals if total is not None]) if sweep.terms else None


def line_sums(
    column: Sequence[Tensor],
    shapes: Sequence[tuple[int, int, int]],
    square: bool,
    flags: Flags,
    unscale: Tensor | None,
    clip: Tensor | None,
) -> Tensor:
    terms = (_gradient(tensor, flags, unscale, clip).square() if square else upcast(tensor) for tensor in column)
    return torch.cat([values.reshape(shape).sum(1).flatten() for values, shape in zip(terms, shapes, strict=True)])


def factor_sums(
    column: Sequence[Tensor],
    shapes: Sequence[tuple[int, int, int]],
    flags: Flags,
    unscale: Tensor | None,
    clip: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows = [(count * height, width, 1) for count, height, width in shapes]
    return line_sums(column, rows, True, flags, unscale, clip), line_sums(column, shapes, True, flags, unscale, clip)
