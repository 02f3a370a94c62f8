"""The transducer joint: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_integers, check_operand, check_probability
from torchweld._core.lattice import packed_cells, within
from torchweld._core.library import distinct
from torchweld._core.portable import keyword_only, refuse_scripting
from torchweld._core.random import draw_seed
from torchweld._ops.speech.joint import reference
from torchweld._ops.speech.joint.autograd import Joint


def _lengths(name: str, lengths: Tensor | None, states: Tensor) -> Tensor:
    batch, longest, _ = states.shape
    if lengths is None:
        return torch.full((batch,), longest, device=states.device)
    check_integers(name, lengths, (batch,), states.device)
    return within(lengths, 1, longest, f"{name} must be at least 1 and at most the padded length")


def check_joint(encoder: Tensor, decoder: Tensor, activation: str, dropout_p: float, packed_rows: int | None) -> None:
    for name, states in (("encoder", encoder), ("decoder", decoder)):
        check_float(name, states)
        if states.dim() != 3 or 0 in states.shape[1:]:
            raise ValueError(f"{name} must be [batch, length, width], got shape {tuple(states.shape)}")
    check_operand("decoder", decoder, (encoder.shape[0], decoder.shape[1], encoder.shape[2]), encoder)
    check_choice("activation", activation, ACTIVATIONS)
    check_probability("dropout_p", dropout_p)
    if packed_rows is not None and packed_rows < 0:
        raise ValueError(f"packed_rows must not be negative, got {packed_rows}")


def transducer_joint(
    encoder: Tensor,
    decoder: Tensor,
    encoder_lengths: Tensor | None = None,
    decoder_lengths: Tensor | None = None,
    *,
    activation: str = "identity",
    dropout_p: float = 0.0,
    training: bool = True,
    packed_rows: int | None = None,
) -> Tensor:
    """`dropout(activation(encoder[:, :, None] + decoder[:, None]))`, with zeros past either length.

    Args:
        encoder: `[batch, frames, width]`.
        decoder: `[batch, labels + 1, width]`.
        encoder_lengths: `[batch]`: each sample's frames. By default, all.
        decoder_lengths: `[batch]`: each sample's labels plus 1. By default, all.
        activation: One of `bias_activation`'s, such as "relu" or "tanh".
        dropout_p: The share of the result that is dropped.
        training: If False, there is no dropout.
        packed_rows: Return `[packed_rows, width]` with no padding between samples, as `rnnt_loss` takes it. It is at
            least the sum of `encoder_lengths * decoder_lengths`, and any further rows are zeros.

    Returns:
        `[batch, frames, labels + 1, width]`, unless it is packed.
    """
    lengths = encoder_lengths, decoder_lengths
    return padded_joint(encoder, decoder, *lengths, activation, dropout_p, training, packed_rows, 0.0)


def padded_joint(
    encoder: Tensor,
    decoder: Tensor,
    encoder_lengths: Tensor | None,
    decoder_lengths: Tensor | None,
    activation: str,
    dropout_p: float,
    training: bool,
    packed_rows: int | None,
    padding: float,
) -> Tensor:
    """`transducer_joint` with `padding` in place of its zeros."""
    check_joint(encoder, decoder, activation, dropout_p, packed_rows)
    frames = _lengths("encoder_lengths", encoder_lengths, encoder)
    columns = _lengths("decoder_lengths", decoder_lengths, decoder)
    cells = None
    if packed_rows is not None:
        cells = packed_cells(packed_rows, frames, columns, encoder.shape[1], decoder.shape[1])
    dtype, p = torch.promote_types(encoder.dtype, decoder.dtype), dropout_p if training else 0.0
    encoder, decoder = distinct(encoder.to(dtype), decoder.to(dtype))
    run = Joint.apply if use_kernels(encoder) else reference.joint
    seed = draw_seed(encoder.device) if p > 0 else None
    return run(encoder, decoder, frames, columns, cells, seed, activation, p, padding)


class TransducerJoint(torch.nn.Module):
    """`transducer_joint` as a module.

    Args:
        activation: One of `bias_activation`'s, such as "relu" or "tanh".
        dropout: The share of the result that is dropped in training.
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(self, *, activation: str = "identity", dropout: float = 0.0) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        check_probability("dropout", dropout)
        super().__init__()
        self.activation, self.dropout = activation, dropout

    @keyword_only("packed_rows")
    def forward(
        self,
        encoder: Tensor,
        decoder: Tensor,
        encoder_lengths: Tensor | None = None,
        decoder_lengths: Tensor | None = None,
        packed_rows: int | None = None,
    ) -> Tensor:
        return transducer_joint(
            encoder, decoder, encoder_lengths, decoder_lengths,
            activation=self.activation, dropout_p=self.dropout, training=self.training, packed_rows=packed_rows,
        )  # fmt: skip
