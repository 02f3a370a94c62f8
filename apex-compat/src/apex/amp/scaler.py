"""The loss scale. Checkpoints of `fp16_utils.FP16_Optimizer` hold this class, pickled, with these attributes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import amp_C


class LossScaler:
    """A dynamic scale halves on overflow, and doubles after `scale_window` checks with none."""

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = min(max_loss_scale, init_scale) if self.dynamic else float(loss_scale)
        if not self._loss_scale > 0:
            raise ValueError(f"the loss scale must be positive or 'dynamic', got {self._loss_scale}")
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._scale_factor, self._scale_seq_len, self._unskipped = scale_factor, scale_window, 0
        self._has_overflow = False
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")  # It moves to the gradients' device.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_scale_factor": 2.0, **state})

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def _flag_beside(self, grads: Sequence[Tensor]) -> Tensor:
        if grads and self._overflow_buf.is_cpu:
            self._overflow_buf = self._overflow_buf.to(grads[0].device)
        return self._overflow_buf

    def unscale(
        self, model_grads: Sequence[Tensor], master_grads: Sequence[Tensor], unused_scale: Any = None,
        models_are_masters: bool = False, scale_override: float | None = None,
    ) -> None:  # fmt: skip
        factor = 1 / (scale_override or self._loss_scale)
        if model_grads:
            amp_C.multi_tensor_scale(0, self._flag_beside(model_grads), [model_grads, master_grads], factor)

    def unscale_with_stashed(
        self, model_grads: Sequence[Tensor], stashed_master_grads: Sequence[Tensor], master_grads: Sequence[Tensor]
    ) -> None:
        if model_grads:
            lists = [model_grads, stashed_master_grads, master_grads]
            amp_C.multi_tensor_axpby(0, self._flag_beside(model_grads), lists, 1 / self._loss_scale, 1.0, 0)

    def update_scale(self) -> bool:
        """Whether to skip the step. A dynamic scale syncs here."""
        self._has_overflow = self.dynamic and (bool(self._has_overflow) or bool(self._overflow_buf.item()))
        self._unskipped = 0 if self._has_overflow else self._unskipped + 1
        if self._has_overflow:
            self._loss_scale = max(self._loss_scale / self._scale_factor, self._min_loss_scale or 0.0)
        elif self.dynamic and self._unskipped >= self._scale_seq_len:
            self._loss_scale, self._unskipped = min(self._loss_scale * self._scale_factor, self._max_loss_scale), 0
        return self._has_overflow


torch.serialization.add_safe_globals([LossScaler])
