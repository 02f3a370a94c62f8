"""Masked softmax: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_broadcasts, check_float, check_probability
from torchweld._core.portable import recorded_as
from torchweld._core.random import draw_seed
from torchweld._ops.attention.softmax import portable, reference
from torchweld._ops.attention.softmax.autograd import Softmax


@recorded_as(portable.masked_softmax)
def masked_softmax(
    input: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    training: bool = True,
) -> Tensor:
    """`dropout(softmax(input * scale + mask))` over the last dimension, in the input's dtype.

    A row with every position masked gives zeros.

    Args:
        input: The scores, `[..., keys]`.
        mask: Broadcasts to the input. A boolean mask hides where it is True; a floating-point one is added.
        scale: Multiplies the input.
        is_causal: Row `i` of the last two dimensions sees columns 0 to `i`.
        dropout_p: The share of the probabilities that is dropped.
        training: If False, there is no dropout.
    """
    check_float("input", input)
    check_probability("dropout_p", dropout_p)
    if input.dim() < 1 + is_causal:
        raise ValueError(f"input must have at least {1 + is_causal} dimensions, got shape {tuple(input.shape)}")
    if mask is not None:
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"mask must be boolean (True hides) or floating-point (added), got {mask.dtype}")
        check_broadcasts("mask", mask, input.shape, input.device)
    p = dropout_p if training else 0.0
    seed = draw_seed(input.device) if p > 0 else None
    run = Softmax.apply if use_kernels(input) else reference.masked_softmax
    return run(input, mask, seed, scale * 1.0, is_causal, p)


class MaskedSoftmax(torch.nn.Module):
    """`masked_softmax` as a module, with that function's options. Its `dropout` applies in training."""

    def __init__(self, scale: float = 1.0, *, is_causal: bool = False, dropout: float = 0.0) -> None:
        check_probability("dropout", dropout)
        super().__init__()
        self.scale, self.is_causal, self.dropout = scale, is_causal, dropout

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        return masked_softmax(
            input,
            mask,
            self.scale * 1.0,
            is_causal=self.is_causal,
            dropout_p=self.dropout * 1.0,
            training=self.training,
        )
