"""Cross entropy: checks, function and module."""

import math

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_placed, check_probability
from torchweld._core.portable import recorded_as
from torchweld._core.precision import loss_dtype
from torchweld._ops.loss.cross_entropy import portable, reference
from torchweld._ops.loss.cross_entropy.autograd import CrossEntropy


def check_loss_options(reduction: str, label_smoothing: float, softcap: float | None, z_loss: float) -> None:
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    check_probability("label_smoothing", label_smoothing)
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")
    if not z_loss >= 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")


def check_labels(
    target: Tensor, positions: tuple[int, ...], weight: Tensor | None, classes: int, input: Tensor
) -> None:
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"target must hold class indices as int64, int32 or uint8, got {target.dtype}")
    check_placed("target", target, positions, input.device)
    if classes == 0:
        raise ValueError("there must be at least one class")
    check_operand("weight", weight, (classes,), input)
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight must not require a gradient: cross entropy has none for class weights")


@recorded_as(portable.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` that reads the logits once each way and never copies them to fp32.

    A target of class probabilities is handed to torch.

    Args:
        softcap: Use `softcap * tanh(input / softcap)` as the logits.
        z_loss: Add `z_loss * logsumexp(logits) ** 2`, times the label's class weight, to each counted position.
        out_dtype: The loss's dtype. By default torch's: the input's, or fp32 under autocast.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    check_float("input", input)
    check_loss_options(reduction, label_smoothing, softcap, z_loss)
    if input.dim() == 0:
        raise ValueError("input must have a class dimension, got a scalar")
    out_dtype = out_dtype or loss_dtype(input)
    if target.is_floating_point() and target.shape == input.shape:
        if softcap is not None or z_loss:
            raise ValueError("softcap and z_loss need a target of class indices, got class probabilities")
        return torch.nn.functional.cross_entropy(
            input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        ).to(out_dtype)
    if input.dim() == 1:
        input, positions = input[None], tuple(target.shape) if target.numel() == 1 else ()
    else:
        positions = (input.shape[0], *input.shape[2:])
    batch, classes, inner = input.shape[0], input.shape[1], math.prod(input.shape[2:])
    check_labels(target, positions, weight, classes, input)

    if input.stride(1) == 1:  # As after `logits.transpose(1, 2)`: every position is a row of adjacent classes.
        input, batch, inner = input.movedim(1, -1), batch * inner, 1
    run = CrossEntropy.apply if use_kernels(input) else reference.cross_entropy
    losses, shares = run(
        input.reshape(batch, classes, inner), target.reshape(batch, inner).long(), weight,
        ignore_index, label_smoothing, softcap or 0.0, z_loss,
    )  # fmt: skip
    if reduction == "none":
        return losses.reshape(positions).to(out_dtype)
    return (losses.sum() if reduction == "sum" else losses.sum() / shares.sum()).to(out_dtype)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on `cross_entropy`, with that function's `softcap` and `z_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        check_loss_options(self.reduction, label_smoothing, softcap, z_loss)
        self.softcap, self.z_loss = softcap, z_loss

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction,
            label_smoothing=self.label_smoothing * 1.0, softcap=None if self.softcap is None else self.softcap * 1.0,
            z_loss=self.z_loss * 1.0,
        )  # fmt: skip
