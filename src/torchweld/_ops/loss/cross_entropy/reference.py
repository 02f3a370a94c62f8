"""Cross entropy in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast


def capped(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(upcast(logits) / softcap) if softcap else upcast(logits)


def label_shares(target: Tensor, counted: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each position's share in the denominator of the mean. A bad label indexes nothing; the caller reports it."""
    shares = counted.to(dtype)
    return shares if weight is None else shares * weight[target.clamp(0, len(weight) - 1)]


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
    values = capped(torch.where(counted[:, None], logits, 0.0), softcap)
    surprise = -values.mT.log_softmax(2).mT  # Torch sums the last axis more accurately than others.
    # nll_loss reports a bad label as torch's cross entropy does, on every device.
    losses = torch.nn.functional.nll_loss(-surprise, target, ignore_index=ignore_index, reduction="none")
    shares = label_shares(target, counted, weight, values.dtype)
    if weight is not None:
        surprise = surprise * weight[:, None]
    losses = (1 - smoothing) * shares * losses
    if smoothing:
        losses = losses + smoothing * surprise.mean(1)
    if z_loss:
        losses = losses + z_loss * shares * values.logsumexp(1).square()
    return torch.where(counted, losses, 0.0), shares
