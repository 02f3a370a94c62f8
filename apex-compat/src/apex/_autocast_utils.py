"""Apex's helpers for autocast, which other libraries import."""

from collections.abc import Sequence
from typing import Any

import torch


def _get_autocast_dtypes() -> Sequence[torch.dtype]:
    return [torch.half, torch.bfloat16]


def _get_current_dtype(dtype: torch.dtype | None = None) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else dtype or torch.float32


def _cast_if_autocast_enabled(*args: Any) -> Any:
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            args = torch.amp.autocast_mode._cast(args, device, torch.get_autocast_dtype(device))
    return args
