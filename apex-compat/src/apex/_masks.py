"""Apex's masks hide where they are not zero, in any dtype."""

from typing import Any

import torch
from torch import Tensor


def hiding(mask: Tensor | None) -> Any:
    return mask if mask is None or mask.dtype == torch.bool else mask != 0
