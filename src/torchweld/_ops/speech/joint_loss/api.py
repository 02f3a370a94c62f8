"""`joint_rnnt_loss`: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_probability
from torchweld._core.lattice import packed_cells
from torchweld._core.library import distinct
from torchweld._core.portable import keyword_only, refuse_scripting
from torchweld._core.precision import autocast_dtype, cast, loss_dtype
from torchweld._core.random import draw_seed
from torchweld._ops.speech.joint.api import check_joint
from torchweld._ops.speech.joint_loss import reference
from torchweld._ops.speech.joint_loss.autograd import JointLoss
from torchweld._ops.speech.rnnt_loss.api import checked_options, checked_transcripts, reduce_losses

_CHUNK_ELEMENTS = 2**26


def joint_rnnt_loss(
    encoder: Tensor,
    decoder: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    *,
    linear_bias: Tensor | None = None,
    activation: str = "relu",
    dropout_p: float = 0.0,
    training: bool = True,
    fastemit_lambda: float = 0.0,
    packed_rows: int | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """`rnnt_loss(linear(transducer_joint(encoder, decoder)), ...)`, a run of rows at a time.

    Neither the joint nor the logits are held whole. Backward computes them again, which is a third more arithmetic.

    The arguments not listed here are those of `transducer_joint` and `rnnt_loss`.

    Args:
        linear_weight: The output layer's weight, `[classes, width]`.
        linear_bias: Its bias, `[classes]`.
        packed_rows: At least the sum of `logit_lengths * (target_lengths + 1)`. With it, padding costs nothing.
        chunk_rows: The rows of a run. By default, as many as make 2^26 logits and joint values.
    """
    check_joint(encoder, decoder, activation, dropout_p, packed_rows)
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    check_float("linear_weight", linear_weight)
    (batch, length, width), classes = encoder.shape, linear_weight.shape[0] if linear_weight.dim() else 0
    check_operand("linear_weight", linear_weight, (classes, width), encoder)
    check_operand("linear_bias", linear_bias, (classes,), encoder)
    if chunk_rows is None:
        chunk_rows = max(_CHUNK_ELEMENTS // (classes + width) // 128, 1) * 128
    if chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, got {chunk_rows}")
    blank, _, clamp, fastemit = checked_options(classes, blank, True, clamp, fastemit_lambda)
    lattice = batch, length, decoder.shape[1], classes
    labels, frames, counts = checked_transcripts(targets, logit_lengths, target_lengths, lattice, encoder.device)
    cells = None if packed_rows is None else packed_cells(packed_rows, frames, counts + 1, length, lattice[2])

    out_dtype = loss_dtype(encoder)
    dtype, p = autocast_dtype(encoder) or encoder.dtype, dropout_p if training else 0.0
    seed = draw_seed(encoder.device) if p > 0 else None
    encoder, decoder = distinct(cast(encoder, dtype), cast(decoder, dtype))
    options = reference.Options(activation, p, chunk_rows, blank, clamp, fastemit)
    run = JointLoss.apply if use_kernels(encoder) else reference.joint_rnnt_loss
    losses = run(encoder, decoder, linear_weight, linear_bias, cells, labels, frames, counts, seed, options)
    return reduce_losses(losses, reduction).to(out_dtype)


class JointRNNTLoss(torch.nn.Module):
    """`joint_rnnt_loss` with its own output layer, and that function's options.

    Args:
        in_features: The width of the encoder's and the decoder's states.
        num_classes: The labels and the blank.
        bias: Whether the output layer has a bias.
        dropout: The share of the joint that is dropped in training.

    Attributes:
        linear: The output layer, which decoding calls directly.
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "relu",
        dropout: float = 0.0,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fastemit_lambda: float = 0.0,
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("reduction", reduction, ("none", "mean", "sum"))
        check_probability("dropout", dropout)
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.activation, self.dropout, self.reduction = activation, dropout, reduction
        self.blank, self.clamp, self.fastemit_lambda = blank, clamp, fastemit_lambda

    @keyword_only("packed_rows")
    def forward(
        self,
        encoder: Tensor,
        decoder: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        packed_rows: int | None = None,
    ) -> Tensor:
        return joint_rnnt_loss(
            encoder, decoder, self.linear.weight, targets, logit_lengths, target_lengths, self.blank, self.clamp,
            self.reduction, linear_bias=self.linear.bias, activation=self.activation, dropout_p=self.dropout,
            training=self.training, fastemit_lambda=self.fastemit_lambda, packed_rows=packed_rows,
        )  # fmt: skip
