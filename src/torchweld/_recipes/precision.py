"""A language model's mixed precision: bf16, or on a card without it, fp16 with loss scaling."""

from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._core.cards import card_of


def _needs_fp16(device: torch.device) -> bool:
    return not card_of(device).has_bf16


def autocast(device: torch.device) -> torch.autocast:
    dtype = torch.float16 if _needs_fp16(device) else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=device.type == "cuda")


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
