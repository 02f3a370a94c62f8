"""Cross entropy for tracers, TorchScript and exporters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import as_loss, is_known, optional_like
from torchweld._core.precision import upcast


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    logits = input if softcap is None and z_loss == 0 and out_dtype is None else upcast(input)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if is_known(target) and target.dtype in (torch.int32, torch.uint8):
        target = target.long()
    weight = optional_like(weight, logits)
    loss = F.cross_entropy(logits, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    if z_loss != 0:
        # `nll_loss` weighs, ignores and reduces the penalty as it does the loss.
        penalty = logits.logsumexp(1 if logits.dim() > 1 else 0, keepdim=True).pow(2).expand_as(logits)
        loss = loss - z_loss * F.nll_loss(penalty, target, weight, size_average, ignore_index, reduce, reduction)
    return as_loss(loss, input, out_dtype)
