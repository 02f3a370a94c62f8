"""Cross entropy over split classes: checks and function."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float
from torchweld._core.collectives import Group, chunk_of, place_in
from torchweld._core.precision import loss_dtype
from torchweld._ops.loss.cross_entropy.api import check_labels, check_loss_options
from torchweld._ops.loss.split_cross_entropy import reference
from torchweld._ops.loss.split_cross_entropy.autograd import SplitCrossEntropy


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    num_classes: int,
    group: Group = None,
    *,
    first_class: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy` where each rank has the logits of some classes. Every rank gets the loss, and calls backward.

    The arguments not listed here are those of `cross_entropy`.

    Args:
        input: `[..., this rank's classes]`.
        target: A class index for each row, counted over all classes and the same on every rank.
        num_classes: Over all ranks.
        group: The ranks that share the classes; by default, all.
        first_class: The class of this rank's first logit. By default they are split as `torch.chunk` splits them.
        weight: `[num_classes]`, the same on every rank.
    """
    check_float("input", input)
    check_loss_options(reduction, label_smoothing, softcap, z_loss)
    if input.dim() == 0:
        raise ValueError("input must have a class dimension, got a scalar")
    check_labels(target, tuple(input.shape[:-1]), weight, num_classes, input)
    classes, usual = input.shape[-1], chunk_of(num_classes, *place_in(group))
    if first_class is None and classes != len(usual):
        raise ValueError(
            f"input must end in this rank's {len(usual)} of {num_classes} classes, got {classes}; "
            "for another split, give first_class"
        )
    first_class = usual.start if first_class is None else first_class
    if not 0 <= first_class <= num_classes - classes:
        raise ValueError(f"{classes} classes from first_class {first_class} do not fit in {num_classes}")

    options = reference.Options(ignore_index, label_smoothing, softcap or 0.0, z_loss, first_class, num_classes)
    logits, labels = input.reshape(target.numel(), classes), target.reshape(-1).long()
    own_weight = None if weight is None else weight[first_class : first_class + classes]
    if logits.numel() and use_kernels(input):
        losses, shares = SplitCrossEntropy.apply(logits, labels, weight, own_weight, options, group)
    else:
        losses, shares, _ = reference.merge(
            reference.report(logits, labels, own_weight, options), labels, weight, options, group
        )
    out_dtype = out_dtype or loss_dtype(input)
    if reduction == "none":
        return losses.view(target.shape).to(out_dtype)
    return (losses.sum() if reduction == "sum" else losses.sum() / shares.sum()).to(out_dtype)
