"""Runs cuBLAS and the cross entropy kernels over chunks of rows. A chunk's logits turn into their gradient in place."""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv
from torchweld._core.products import add_product_, product, product_into
from torchweld._ops.loss.cross_entropy.kernels import cross_entropy_forward, cross_entropy_in_place
from torchweld._ops.loss.linear_cross_entropy.reference import chunk_rows, padded_classes

# In fp16, the logits' gradient is scaled so that its largest entry is about this, and small probabilities survive.
_FP16_PEAK = 1024.0


@Kernel
def linear_cross_entropy_backward_scale_kernel(
    values: tl.tensor, factor: tl.tensor, out: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Scales a gradient by a factor on the device. In place, a factor of 1 returns before touching the values."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offset = start + tl.arange(0, BLOCK)
    if out is None and tl.load(factor) == 1:
        return
    target = values if out is None else out
    if start + BLOCK <= count:
        tl.store(target + offset, tl.load(values + offset).to(tl.float32) * tl.load(factor))
    else:
        tl.store(target + offset, load(values + offset, offset < count) * tl.load(factor), mask=offset < count)


def scale(out: Tensor | None, values: Tensor, factor: Tensor, _dtype: torch.dtype | None = None) -> None:
    """With no `out`, in place."""
    linear_cross_entropy_backward_scale_kernel(
        cdiv(values.numel(), 4096), values.contiguous(), factor, out, values.numel(), BLOCK=4096, num_warps=8
    )


scale_in_place = scale


class _WeightSum:
    """The weight's gradient, summed over chunks in fp32.

    For a 16-bit result, the first half of the sums borrows the result's own memory, so they cost half their size.
    """

    def __init__(self, result: Tensor, single_product: bool) -> None:
        self.result, self.started = result, False
        classes, width = result.shape
        self.parts = [result]
        if result.itemsize == 2 and not single_product:
            half = classes // 256 * 128
            borrowed = result.view(-1)[: 2 * half * width].view(torch.float32).view(half, width)
            self.parts = [borrowed, result.new_empty(classes - half, width, dtype=torch.float32)]

    def add(self, grad_logits: Tensor, input: Tensor) -> None:
        for part, columns in zip(self.parts, grad_logits.split([len(part) for part in self.parts], 1), strict=True):
            add_product_(part, columns.t(), input, beta=float(self.started))
        self.started = True

    def finish(self, factor: Tensor | None) -> None:
        if len(self.parts) == 1:
            if factor is not None:
                scale(None, self.result, factor)
            return
        borrowed, own = self.parts
        factor = own.new_ones(()) if factor is None else factor
        # The sums are narrowed front to back. Rows n to 2n land where rows n/2 to n were, which are done by then.
        done = min(len(borrowed), 4096)
        scale(self.result[:done], borrowed[:done].clone(), factor)
        while done < len(borrowed):
            end = min(2 * done, len(borrowed))
            scale(self.result[done:end], borrowed[done:end], factor)
            done = end
        scale(self.result[done:], own, factor)


def _aligned(linear_weight: Tensor, linear_bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The layer in `dtype`, with zero classes added up to `padded_classes`."""
    extra = padded_classes(len(linear_weight)) - len(linear_weight)
    matrix = F.pad(linear_weight.to(dtype), (0, 0, 0, extra)) if extra else linear_weight.to(dtype)
    return matrix, None if linear_bias is None else F.pad(linear_bias.to(dtype), (0, extra))


def linear_cross_entropy(
    outputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad_losses: Tensor | None,
    dtype: torch.dtype,
    _input_dtype: torch.dtype | None,
    _weight_dtype: torch.dtype | None,
    _bias_dtype: torch.dtype | None,
    _logits_dtype: torch.dtype | None,
    ignore_index: int,
    *options: float,
) -> None:
    losses, grad_input, grad_weight, grad_bias, grad_logits = outputs
    grads = [grad for grad in outputs[1:] if grad is not None]
    if len(input) == 0:
        for grad in grads:
            grad.zero_()
        return
    classes = len(linear_weight)
    matrix, bias = _aligned(linear_weight, linear_bias, dtype)
    step = chunk_rows(len(input), len(matrix), dtype.itemsize, 0 if grad_weight is None else 4 * matrix.numel())
    buffer = (
        grad_logits if grad_logits is not None and grad_logits.dtype == dtype else matrix.new_empty(step, len(matrix))
    )
    undo = None
    if grad_losses is not None and dtype == torch.float16:
        largest = grad_losses.abs().max() * (1 if weight is None else weight.abs().max())
        undo = torch.where(largest > 0, largest.log2().ceil().exp2() / _FP16_PEAK, 1.0)
        grad_losses = grad_losses / undo
    weight_sum = None if grad_weight is None else _WeightSum(grad_weight, step == len(input) and undo is None)
    bias_sum = losses.new_zeros(len(matrix))

    for start in range(0, len(input), step):
        rows = slice(start, start + step)
        features, labels = input[rows].to(dtype), target[rows, None]
        padded = buffer[: len(features)]
        product_into(padded, features, matrix.t(), bias)
        logits = padded[:, :classes, None]
        if grad_losses is None or not grads:
            results = losses[rows, None], losses.new_empty(labels.shape), losses.new_empty(len(features), 1, 2)
            cross_entropy_forward(results, logits, labels, weight, ignore_index, *options)
            continue
        cross_entropy_in_place(
            losses[rows, None], grad_losses[rows, None], logits, labels, weight, ignore_index, *options
        )
        if grad_input is not None and undo is not None:
            scale(grad_input[rows], product(padded, matrix, torch.float32), undo)
        elif grad_input is not None:
            add_product_(grad_input[rows], padded, matrix, beta=0.0)
        if weight_sum is not None:
            weight_sum.add(padded[:, :classes], features)
        if grad_bias is not None:
            bias_sum += column_sums(padded, torch.float32)
        if grad_logits is not None and undo is not None:
            scale(grad_logits, padded, undo)

    del buffer, padded, logits
    if weight_sum is not None:
        weight_sum.finish(undo)
    if grad_bias is not None:
        grad_bias.copy_(bias_sum[:classes] if undo is None else bias_sum[:classes] * undo)
