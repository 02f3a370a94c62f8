"""Loss scales that the program applies itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex.fp16_utils.fp16util import to_python_float
from torchweld.optim import multi_tensor

__all__ = ["DynamicLossScaler", "LossScaler", "to_python_float"]


class LossScaler:
    """A fixed scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        pass

    def scale_gradient(self, module: Any, grad_in: Sequence[Tensor], grad_out: Any) -> tuple[Tensor, ...]:
        return tuple(grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss * self.loss_scale).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """It shrinks on overflow, to 1 at least, and grows every `scale_window` steps since the last."""

    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window, self.cur_iter, self.last_overflow_iter = scale_factor, scale_window, 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return not multi_tensor.all_finite([param.grad for param in params if param.grad is not None])

    def update_scale(self, overflow: bool) -> None:
        advance_scale(self, overflow)


def advance_scale(scaler: Any, overflow: bool) -> None:
    if overflow:
        scaler.cur_scale, scaler.last_overflow_iter = max(scaler.cur_scale / scaler.scale_factor, 1), scaler.cur_iter
    elif (scaler.cur_iter - scaler.last_overflow_iter) % scaler.scale_window == 0:
        scaler.cur_scale *= scaler.scale_factor
    scaler.cur_iter += 1


torch.serialization.add_safe_globals([LossScaler, DynamicLossScaler])
