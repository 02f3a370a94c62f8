"""Cross entropy in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
) -> tuple[Tensor, Tensor]:
    """Each position's loss, and its share in the denominator of the mean. `logits` is `[batch, classes, positions]`."""
    counted = target != ignore_index
    values = torch.where(counted[:, None], upcast(logits), 0.0)
    if softcap:
        values = softcap * torch.tanh(values / softcap)
    surprise = -values.mT.log_softmax(2).mT  # Torch sums the last axis more accurately than others.
    # nll_loss reports a bad label as torch's cross entropy does, on every device.
    losses = torch.nn.functional.nll_loss(-surprise, target, ignore_index=ignore_index, reduction="none")
    shares = counted.to(values.dtype)
    if weight is not None:
        shares = shares * weight[torch.where(counted, target, 0)]
        surprise = surprise * weight[:, None]
    losses = (1 - smoothing) * shares * losses
    if smoothing:
        losses = losses + smoothing * surprise.mean(1)
    if z_loss:
        losses = losses + z_loss * shares * values.logsumexp(1).square()
    return torch.where(counted, losses, 0.0), shares
