"""Linear cross entropy: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.portable import keyword_only, recorded_as
from torchweld._core.precision import autocast_dtype, compute_dtype, loss_dtype
from torchweld._core.products import as_matrix
from torchweld._ops.dense.linear.api import check_features, check_linear
from torchweld._ops.loss.cross_entropy.api import check_labels, check_loss_options
from torchweld._ops.loss.cross_entropy.reference import label_shares
from torchweld._ops.loss.linear_cross_entropy import portable, reference
from torchweld._ops.loss.linear_cross_entropy.autograd import LinearCrossEntropy, Options


def counted_rows(counted: Tensor, bound: int | None) -> Tensor | None:
    """Rows that include every counted one; None if finding fewer than all of them would need a host sync."""
    if counted.is_cpu and not torch.compiler.is_compiling():
        rows = counted.nonzero()[:, 0]
        if bound is not None and len(rows) > bound:
            raise ValueError(f"max_targets must be at least the {len(rows)} targets that count, got {bound}")
        return rows if len(rows) < len(counted) else None
    if bound is None or bound >= len(counted):
        return None
    torch._assert_async(counted.sum() <= bound, "linear_cross_entropy: more targets count than max_targets allows")
    return torch.argsort((~counted).to(torch.uint8), stable=True)[: -(-bound // 64) * 64]


@recorded_as(portable.linear_cross_entropy)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    max_targets: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, holding only a chunk of the logits at a time.

    For a sum or a mean, the gradients are computed with the loss, so the logits are computed once. With "none",
    backward computes them again. The arguments not listed here are those of `cross_entropy`.

    Args:
        input: `[..., features]`.
        linear_weight: `[classes, features]`.
        target: A class index for each row of the input.
        linear_bias: `[classes]`.
        weight: `[classes]`: each class's weight in the loss.
        ignore_index: The target of a row that does not count. None means -100.
        max_targets: A bound on how many targets are not `ignore_index`. Only that many rows are multiplied, and a bound
            that is too low is an error. On the CPU, ignored rows are skipped without it.
    """
    check_linear(("linear_weight", "linear_bias"), input, check_features(input), linear_weight, linear_bias)
    check_loss_options(reduction, label_smoothing, softcap, z_loss)
    check_labels(target, input.shape[:-1], weight, len(linear_weight), input)
    if max_targets is not None and max_targets < 0:
        raise ValueError(f"max_targets must not be negative, got {max_targets}")
    ignore_index = -100 if ignore_index is None else ignore_index
    dtype = autocast_dtype(input) or input.dtype
    out_dtype = out_dtype or loss_dtype(input)

    features, labels = as_matrix(input), target.flatten().long()
    rows = counted_rows(labels != ignore_index, max_targets)
    if rows is not None:
        features, labels = features.index_select(0, rows), labels.index_select(0, rows)
    shares = label_shares(labels, labels != ignore_index, weight, compute_dtype(dtype))
    divisor = shares.sum() if reduction == "mean" else shares.new_ones(())

    options = Options(ignore_index, label_smoothing, softcap or 0.0, z_loss)
    if use_kernels(input):
        loss = LinearCrossEntropy.apply(
            features, linear_weight, linear_bias, labels, weight, None if reduction == "none" else divisor,
            dtype, options, torch.is_grad_enabled(),
        )  # fmt: skip
    else:
        loss = reference.linear_cross_entropy(features, linear_weight, linear_bias, labels, dtype, weight, *options)
        loss = loss if reduction == "none" else loss.sum() / divisor
    if reduction == "none":
        loss = (loss if rows is None else loss.new_zeros(target.numel()).index_copy(0, rows, loss)).view(target.shape)
    return loss.to(out_dtype)


class LinearCrossEntropyLoss(torch.nn.Module):
    """`linear_cross_entropy` with its own output layer, and that function's options.

    Args:
        in_features: The input's features.
        num_classes: The output layer's outputs.
        bias: Whether the output layer has a bias.

    Attributes:
        linear: The output layer, a `torch.nn.Linear`.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        check_loss_options(reduction, label_smoothing, softcap, z_loss)
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.softcap, self.z_loss = softcap, z_loss

    @keyword_only("max_targets")
    def forward(self, input: Tensor, target: Tensor, max_targets: int | None = None) -> Tensor:
        return linear_cross_entropy(
            input, self.linear.weight, target, linear_bias=self.linear.bias, weight=self.weight,
            reduction=self.reduction, ignore_index=self.ignore_index, label_smoothing=self.label_smoothing * 1.0,
            softcap=None if self.softcap is None else self.softcap * 1.0, z_loss=self.z_loss * 1.0,
            max_targets=max_targets,
        )  # fmt: skip
