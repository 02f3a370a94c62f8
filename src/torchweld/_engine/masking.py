"""Masks that hold elements of parameters at zero through an optimizer's steps."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchweld._engine.rule import Flags
from torchweld._engine.sorter import Sorter

_SORTER = Sorter()


class Masks:
    """Boolean masks by parameter. `version` tells an optimizer that the addresses in its tables are out of date."""

    def __init__(self) -> None:
        self._masks: dict[Tensor, Tensor] = {}
        self.version = 0

    def __contains__(self, param: Tensor) -> bool:
        return param in self._masks

    def replace(self, masks: dict[Tensor, Tensor]) -> None:
        """In the old masks' memory where there is some, which a captured step goes on reading."""
        self._masks = {
            param: self.of(param).copy_(mask) if param in self else mask.clone() for param, mask in masks.items()
        }
        self.version += 1

    def of(self, param: Tensor) -> Tensor:
        """The mask follows its parameter to another device or layout."""
        mask = self._masks[param]
        if mask.device != param.device or mask.stride() != param.stride():
            mask = self._masks[param] = torch.empty_like(param, dtype=torch.bool).copy_(mask)
            self.version += 1
        return mask


def apply_mask(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return p, ()


@torch._disable_dynamo
@torch.no_grad()
def zero_masked_(tensors: Sequence[Tensor], masks: Sequence[Tensor]) -> None:
    columns = {"target": tensors, "grad": tensors, "mask": masks}
    for bucket in _SORTER.sort(columns, lambda: columns, Flags(masked=True)).buckets_at(columns):
        bucket.update(apply_mask)
    torch.autograd.graph.increment_version(tensors)


def _mask_in_hook(masks: Masks, gradients: bool, optimizer: Optimizer, *_: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"] if param in masks]
    params = [param for param in params if not gradients or param.grad is not None]
    zero_masked_([param.grad if gradients else param for param in params], list(map(masks.of, params)))


def attach_masks(optimizer: Any, masks: Masks) -> None:
    attached = vars(optimizer).setdefault("_attached_masks", [])
    if masks in attached:
        return
    attached.append(masks)
    if not getattr(optimizer, "_masks_in_its_pass", False):
        optimizer.register_step_pre_hook(functools.partial(_mask_in_hook, masks, True))
        optimizer.register_step_post_hook(functools.partial(_mask_in_hook, masks, False))
