"""The extension behind `apex.contrib.xentropy`. A row labelled -100 gives zeros."""

import torch
from torch import Tensor

from torchweld._interop import (
    check_float,
    check_labels,
    check_operand,
    cross_entropy_backward,
    cross_entropy_forward,
    reference_cross_entropy,
    upcast,
    use_kernels,
)

_IGNORED = -100


def _rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    check_float("logits", logits)
    if logits.dim() != 2:
        raise ValueError(f"logits must be [rows, classes], got shape {tuple(logits.shape)}")
    check_labels(labels, (len(logits),), None, logits.shape[1], logits)
    return logits[..., None], labels.long()[:, None]


@torch.no_grad()
def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss and log-sum-exp, in fp32."""
    arguments = *_rows(logits, labels), None, _IGNORED, float(smoothing), 0.0, 0.0
    if use_kernels(logits):
        losses, _, statistics = cross_entropy_forward(*arguments)
        return losses.flatten(), statistics.sum((1, 2))
    return reference_cross_entropy(*arguments)[0].flatten(), upcast(logits).logsumexp(1).where(labels != _IGNORED, 0.0)


@torch.no_grad()
def backward(grad_loss: Tensor, logits: Tensor, max_log_sum_exp: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    rows, targets = _rows(logits, labels)
    check_operand("grad_loss", grad_loss, labels.shape, logits)
    check_operand("max_log_sum_exp", max_log_sum_exp, labels.shape, logits)
    if use_kernels(logits):
        statistics = torch.nn.functional.pad(max_log_sum_exp.float()[:, None, None], (0, 1))
        options = None, _IGNORED, float(smoothing), 0.0, 0.0
        return cross_entropy_backward(grad_loss.float()[:, None], statistics, rows, targets, *options)[..., 0]
    classes = torch.arange(logits.shape[1], device=logits.device)
    slope = (upcast(logits) - max_log_sum_exp[:, None]).exp() - smoothing / len(classes)
    slope = torch.where(targets == classes, slope - (1 - smoothing), slope)
    return (slope * grad_loss[:, None]).where(targets != _IGNORED, 0.0).to(logits.dtype)
