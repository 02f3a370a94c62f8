"""The middle of attention."""

from torch import Tensor

from apex._masks import hiding
from torchweld.functional import masked_softmax


def fast_mask_softmax_dropout_func(
    is_training: bool, heads: int, inputs: Tensor, pad_mask: Tensor | None, mask_additive: bool, dropout_prob: float
) -> Tensor:
    """`inputs` are `[batch * heads, queries, keys]`, and `pad_mask` is `[batch, keys]`."""
    if pad_mask is not None:
        pad_mask = (pad_mask if mask_additive else hiding(pad_mask))[:, None, None]
    scores = inputs.unflatten(0, (-1, heads))
    return masked_softmax(scores, pad_mask, dropout_p=dropout_prob, training=is_training).flatten(0, 1)
