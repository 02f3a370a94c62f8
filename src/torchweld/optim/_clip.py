"""Gradient clipping by global norm."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchweld._core.sharding import placed_like
from torchweld.optim._lists import checked_buckets, scale_buckets, total_norm


@torch._disable_dynamo
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`. The norm is summed and returned in fp32, and is whole for DTensors.

    Gradients that need no clipping are not rewritten. An optimizer's `max_grad_norm` is cheaper still.
    Norms other than 2 and infinity are handed to torch.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, got {max_norm}")
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    params = list({id(param): param for param in listed if param.grad is not None}.values())
    if not params or float(norm_type) not in (2.0, math.inf):
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite, foreach)
    grads = []
    for param in params:
        grads.append(placed_like(param.grad, param))
        if grads[-1] is not param.grad:
            param.grad = grads[-1]
    buckets = checked_buckets(tensors=grads)
    norm = total_norm(buckets, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is non-finite, so it cannot be clipped")
    factor = (max_norm / (norm + 1e-6)).clamp_(max=1.0)
    scale_buckets(buckets, grads, factor, skip=factor == 1)
    return norm
