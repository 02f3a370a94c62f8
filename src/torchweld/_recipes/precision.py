"""A language model's mixed precision: bf16, or on a card without it, fp16 with loss scaling."""

from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._core.cards import card_of
from torchweld._ops.dense.fp8.api import why_not


def _needs_fp16(device: torch.device) -> bool:
    return not card_of(device).has_bf16


def autocast(device: torch.device) -> torch.autocast:
    dtype = torch.float16 if _needs_fp16(device) else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=device.type == "cuda")


def with_fp8(size: Any, notes: list[str], device: torch.device) -> tuple[Any, list[str]]:
    """A transformer's size with FP8 turned on if it gains by it, and the notes with a line that says so."""
    reason = why_not(device, torch.bfloat16, size.width, (3 * size.width,))
    note = f"The model runs without FP8, because {reason}." if reason else "Our layers multiply in FP8."
    return size._replace(fp8=reason is None), [*notes, note]


class Updater:
    """Backward, clipping and the step. Our optimizer clips by itself, and torch's is clipped here."""

    def __init__(self, optimizer: torch.optim.Optimizer, fused: bool, device: torch.device) -> None:
        self.optimizer, self.fused = optimizer, fused
        scaler_type = optim.GradScaler if fused else torch.amp.GradScaler
        self.scaler = scaler_type(device.type, 4096.0, enabled=_needs_fp16(device))
        self.trainers: list[Any] = [optimizer, self.scaler] if self.scaler.is_enabled() else [optimizer]

    def learn_from(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        if not self.fused:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
