"""The depthwise convolution's kernels.

A thread owns one channel of a strip of columns, and slides down the image with all that it reuses in registers: a row
of a 7 x 7 window takes 13 loads for 343 multiply-adds. Neighbouring threads take neighbouring channels, whatever their
count. Every row is loaded one step before its use, since few warps fit beside so many registers.
"""

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load, load_optional
from torchweld._core.launch import Kernel, cdiv, dense, multiprocessors, register_limit
from torchweld._ops.conv.depthwise.rows import (
    add_rows,
    columns_inside,
    correlate_each,
    load_row,
    load_window,
    prefetch_row,
    repeat,
    row_sum,
    shift,
    store_row,
    widen,
)

_STRIP = 7  # It divides the sizes that a 224 x 224 image passes through.
_THREADS = 128
_REGISTERS = {3: 64, 5: 128, 7: 168}  # For each thread, by window.
_LEAST_BAND = 7


@Kernel
def depthwise_forward_taps_kernel(
    weight: tl.tensor, taps: tl.tensor, channels: tl.int64, WINDOW: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Puts the channels last. Read from the weight itself, each tap would cost a warp 32 cache lines."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < channels * (WINDOW * WINDOW)
    tl.store(taps + index, load(weight + index % channels * (WINDOW * WINDOW) + index // channels, mask), mask=mask)


@Kernel.named(lambda FLIP: "depthwise_backward_input_kernel" if FLIP else "depthwise_forward_kernel")
def depthwise_kernel(
    input: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    batch: tl.int64,
    channels: tl.int64,
    height: tl.int64,
    width: tl.int64,
    row_padding: tl.int64,
    band: tl.int64,
    FLIP: tl.constexpr,
    PADDING: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes `band` rows of a strip. An input row goes into the `WINDOW` output rows in flight, and ends the oldest."""
    SPAN: tl.constexpr = STRIP + WINDOW - 1
    out_height, out_width = height + 2 * row_padding - (WINDOW - 1), width + (2 * PADDING - WINDOW + 1)
    strips, bands, step = (out_width + (STRIP - 1)) // STRIP, (out_height + band - 1) // band, channels.to(tl.int32)
    thread, top = tl.program_id(0) // bands * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) % bands * band
    channel, strip = thread % channels, thread // channels
    sample, left = strip // strips, strip % strips * STRIP
    readable, inner = columns_inside(left - PADDING, width, sample < batch, SPAN), left > 0
    writable = columns_inside(left, out_width, sample < batch, STRIP)

    first = tl.maximum(top - row_padding, 0)
    first_out = first + row_padding - (WINDOW - 1)
    steps = (tl.minimum(top + band, out_height) - first_out).to(tl.int32)
    reads, unfinished = tl.minimum(height - first, steps).to(tl.int32), (top - first_out).to(tl.int32)
    source = input + ((sample * height + first) * width + left - PADDING) * channels + channel
    place = ((sample * out_height + first_out) * out_width + left) * channels + channel
    ahead = load_row(source, step, readable, inner, PADDING, SPAN)
    if FLIP:
        window = load_window(taps + channel, step, WINDOW)
    else:  # The oldest row in flight meets the window's last.
        window = load_window(taps + (WINDOW * WINDOW - 1) * channels + channel, -step, WINDOW)
    fresh = repeat(load_optional(bias, channel, sample < batch, 0.0), STRIP)
    totals = repeat(fresh, WINDOW)
    for index in range(tl.maximum(reads, 1)):  # It is never 0, and knowing so spares the compiler some spills.
        row = widen(ahead)
        source += width * channels
        ahead = load_row(source, step, tl.where(index + 1 < reads, readable, 0), inner, PADDING, SPAN)
        finished = tl.where(index >= unfinished, writable, 0)
        if addend is not None:
            extra = load_row(addend + place, step, finished, inner, 0, STRIP)
            soon = index + WINDOW // 2
            wanted = tl.where((soon >= unfinished) & (soon < steps), writable, 0)
            prefetch_row(addend + place + WINDOW // 2 * out_width * channels, step, wanted)
        coming = tl.where(index + 3 < reads, readable - PADDING, 0)
        prefetch_row(source + (2 * width + PADDING) * channels, step, coming)  # Two rows past `ahead`.
        totals = correlate_each(shift(totals, fresh), row, window)
        store_row(out + place, step, finished, totals[0] if addend is None else add_rows(totals[0], widen(extra)))
        place += out_width * channels
    for index in range(reads, steps):  # Below the image there is nothing to add.
        finished = tl.where(index >= unfinished, writable, 0)
        if addend is not None:
            extra = load_row(addend + place, step, finished, inner, 0, STRIP)
        totals = shift(totals, fresh)
        store_row(out + place, step, finished, totals[0] if addend is None else add_rows(totals[0], widen(extra)))
        place += out_width * channels


@Kernel
def depthwise_backward_weight_kernel(
    grad_out: tl.tensor,
    input: tl.tensor,
    partials: tl.tensor,
    batch: tl.int64,
    channels: tl.int64,
    height: tl.int64,
    width: tl.int64,
    row_padding: tl.int64,
    band: tl.int64,
    slots: tl.int64,
    PADDING: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums each tap's gradient, and the bias's, over `band` rows of every `slots`-th strip.

    Each input row meets the last `WINDOW` rows of `grad_out`. `partials` is `[taps + 1, bands, slots, channels]`.
    """
    SPAN: tl.constexpr = STRIP + WINDOW - 1
    out_height, out_width = height + 2 * row_padding - (WINDOW - 1), width + (2 * PADDING - WINDOW + 1)
    strips, bands, step = (out_width + (STRIP - 1)) // STRIP, (out_height + band - 1) // band, channels.to(tl.int32)
    thread = (tl.program_id(0) // bands).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    channel, slot, top = thread % step, thread // step, tl.program_id(0) % bands * band
    first = top - row_padding
    grad_rows = tl.minimum(out_height - top, band).to(tl.int32)
    above, steps = tl.maximum(-first, 0).to(tl.int32), tl.minimum(height - first, grad_rows + (WINDOW - 1)).to(tl.int32)

    zero = tl.zeros((BLOCK,), tl.float32)
    totals, bias_total = repeat(repeat(zero, WINDOW), WINDOW), tl.zeros((BLOCK,), tl.float32)
    for first_strip in range(0, batch * strips, slots):
        sample, left = (first_strip + slot) // strips, (first_strip + slot) % strips * STRIP
        readable, inner = columns_inside(left - PADDING, width, sample < batch, SPAN), left > 0
        has_grad = columns_inside(left, out_width, sample < batch, STRIP)
        source = input + ((sample * height + first + above) * width + left - PADDING) * channels + channel
        grad_source = grad_out + ((sample * out_height + top) * out_width + left) * channels + channel
        ahead = load_row(source, step, readable, inner, PADDING, SPAN)
        grad_ahead = load_row(grad_source, step, has_grad, inner, 0, STRIP)
        grads = repeat(repeat(zero, STRIP), WINDOW)
        for index in range(above):  # Above the image there is nothing to multiply.
            grads = shift(grads, widen(grad_ahead))
            grad_source += out_width * channels
            grad_ahead = load_row(grad_source, step, tl.where(index + 1 < grad_rows, has_grad, 0), inner, 0, STRIP)
            bias_total += row_sum(grads[WINDOW - 1])
        for index in range(above, steps):
            row, grads = widen(ahead), shift(grads, widen(grad_ahead))
            source += width * channels
            grad_source += out_width * channels
            ahead = load_row(source, step, tl.where(index + 1 < steps, readable, 0), inner, PADDING, SPAN)
            grad_ahead = load_row(grad_source, step, tl.where(index + 1 < grad_rows, has_grad, 0), inner, 0, STRIP)
            bias_total += row_sum(grads[WINDOW - 1])
            totals = correlate_each(totals, row, grads)

    sums: tl.tuple = ()
    for down in tl.static_range(WINDOW):
        sums = sums + totals[WINDOW - 1 - down]
    target = partials + tl.program_id(0) % bands * slots * channels + thread
    store_row(target, bands * slots * channels, tl.where(slot < slots, len(sums) + 1, 0), sums + (bias_total,))


@Kernel
def depthwise_backward_sums_kernel(
    partials: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    count: tl.int64,
    channels: tl.int64,
    channel_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the partial sums in a fixed order, and puts each where its parameter has it."""
    TAPS: tl.constexpr = WINDOW * WINDOW
    tap = (tl.program_id(0) % (TAPS + 1)).to(tl.int64)
    channel = (tl.program_id(0) // (TAPS + 1)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += load(partials + (tap * count + row) * channels + channel, (row < count) & (channel < channels))
    sums = tl.sum(total, 0)
    place = channel * channel_stride + tap // WINDOW * row_stride + tap % WINDOW * column_stride
    if tap < TAPS:
        tl.store(grad_weight + place, sums, mask=channel < channels)
    elif grad_bias is not None:
        tl.store(grad_bias + channel, sums, mask=channel < channels)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _tile(window: int) -> dict[str, int]:
    return {
        "WINDOW": window,
        "STRIP": _STRIP,
        "BLOCK": _THREADS,
        "num_warps": _THREADS // 32,
        **register_limit(_REGISTERS[window]),
    }


def _resident_threads(device: torch.device, window: int) -> int:
    return multiprocessors(device) * (65536 // _REGISTERS[window] // _THREADS) * _THREADS


def _band(height: int, threads: int, resident: int) -> int:
    """The rows that a thread takes. A cut repeats the work on the rows around it, so cuts only fill the GPU."""
    bands = max(min(resident // max(threads, 1), height // _LEAST_BAND), 1)
    return min(cdiv(height, bands), 2**30)


def _convolve(
    input: Tensor, taps: Tensor, bias: Tensor | None, addend: Tensor | None, out: Tensor, *padding: int, flip: bool
) -> None:
    batch, channels, height, width = out.shape
    threads, window = batch * cdiv(width, _STRIP) * channels, len(taps)
    band = _band(height, threads, _resident_threads(out.device, window))
    programs = cdiv(threads, _THREADS) * cdiv(height, band)
    tensors = _channels_last(input), taps, bias, addend, out
    depthwise_kernel(programs, *tensors, *input.shape, padding[0], band, FLIP=flip, PADDING=padding[1], **_tile(window))


def depthwise_forward(
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    row_padding: int,
    column_padding: int,
    _dtype: torch.dtype,
) -> None:
    out, taps = outputs
    window, _, channels = taps.shape
    programs = cdiv(taps.numel(), _THREADS)
    depthwise_forward_taps_kernel(programs, weight.contiguous(), taps, channels, WINDOW=window, BLOCK=_THREADS)
    _convolve(input, taps, dense(bias), None, out, row_padding, column_padding, flip=False)


def depthwise_backward_input(
    grad_input: Tensor,
    grad_out: Tensor,
    taps: Tensor,
    addend: Tensor | None,
    row_padding: int,
    column_padding: int,
    _dtype: torch.dtype,
) -> None:
    reach, addend = len(taps) - 1, None if addend is None else _channels_last(addend)
    padding = reach - row_padding, reach - column_padding
    _convolve(grad_out, taps.contiguous(), None, addend, grad_input, *padding, flip=True)


def depthwise_backward_weight(
    outputs: tuple[Tensor, Tensor | None],
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    row_padding: int,
    column_padding: int,
    _bias: torch.dtype | None,
) -> None:
    batch, channels, height, width = grad_out.shape
    strips, window = batch * cdiv(width, _STRIP), weight.shape[-1]
    resident = _resident_threads(input.device, window)
    band = _band(height, strips * channels, resident)
    # No more threads than run at once, since each leaves a window of partial sums.
    turns = max(cdiv(strips, max(resident // channels, 1)), 1)
    bands, slots = cdiv(height, band), cdiv(strips, turns)
    partials = input.new_empty(size=(window * window + 1, bands * slots, channels), dtype=torch.float32)
    depthwise_backward_weight_kernel(
        cdiv(slots * channels, _THREADS) * bands, _channels_last(grad_out), _channels_last(input), partials,
        *input.shape, row_padding, band, slots, PADDING=column_padding, **_tile(window),
    )  # fmt: skip
    channel_stride, _, row_stride, column_stride = outputs[0].stride()
    depthwise_backward_sums_kernel(
        len(partials) * cdiv(channels, 32), partials, *outputs, bands * slots, channels,
        channel_stride, row_stride, column_stride, WINDOW=window, ROWS=64, BLOCK=32,
    )  # fmt: skip
