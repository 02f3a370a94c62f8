"""The methods of 2020's `DistributedFusedAdam`, whose maths is that of `apex.contrib`'s `FusedAdam`."""

import math
from typing import Any

import torch
from torch import Tensor

import fused_adam_cuda
from apex import _rules, _updates
from apex.contrib.optimizers._global_scale import GloballyScaled
from apex.optimizers._base import Closure
from torchweld._interop import ParamGroup, local

_COLUMNS = ("exp_avg", "exp_avg_sq", "master")


class AdamOf2020(GloballyScaled):
    """Apex steps during backward and undoes that after an overflow. Here the step waits for the norm."""

    eps_mode = 1
    _is_of_2020 = False
    _has_overflow = False
    _can_undo = False

    def _numbers(self, group: ParamGroup) -> ParamGroup:
        numbers = super()._numbers(group)
        if self._is_of_2020:
            numbers["bias_correction"] = "step" if group["bias_correction"] else False
            numbers |= {"eps_inside_sqrt": not self.eps_mode, "decoupled_weight_decay": True}
        return numbers

    def set_global_scale(self, global_scale: Tensor | float) -> None:
        """Only programs of 2020 call it, and they all must."""
        super().set_global_scale(global_scale)
        self._is_of_2020 = True

    def complete_reductions(self) -> None:
        super().complete_reductions()
        self._last_norm, self._can_undo = self._last_norm.item(), False
        if not math.isfinite(self._last_norm):  # A program may now leave out the step, and zero only `param.grad`.
            self._reducer.clear()

    @property
    def peek_overflow(self) -> bool:
        return self._has_overflow

    @property
    def has_overflow(self) -> bool:
        """Whether the last step was skipped. Reading it clears it."""
        found, self._has_overflow = self._has_overflow, False
        return found

    def strided_check_finite(
        self, output_params: Tensor, stride: int = 1, start: int = -1, end: int = -1, clear: bool = True
    ) -> bool:
        values = output_params[start:end] if 0 <= start < end else output_params
        fused_adam_cuda.strided_check_finite(self._overflow_buf, values, stride, clear)
        self._has_overflow = bool(self._overflow_buf)
        return self._has_overflow

    def _step_of_2020(self, closure: Closure, scaler: Any) -> Any:
        loss = self._scaled_step(closure, scaler, self.param_groups[0].get("max_grad_norm", 0.0))
        self._can_undo = math.isfinite(self._last_norm)
        self._has_overflow = not self._can_undo
        return loss

    @torch.no_grad()
    def revert_step(self) -> None:
        """Drops the gradients of a step that is still to come, or else undoes the last one unless it was skipped."""
        reducer, inner = self._reducer, self._inner
        pending = reducer.settled or any(param.grad is not None for param in reducer.shards)
        if self._can_undo and not pending:
            for group in inner.param_groups:
                for param in group["params"]:
                    if (grad := inner._reduced.get(param)) is not None:
                        self._undo(reducer.shards[param], grad, inner.state[param], group)
            reducer.gather_weights()
        self._can_undo = False
        self.zero_grad()

    def _undo(self, shard: Tensor, grad: Tensor, state: dict[str, Tensor], group: ParamGroup) -> None:
        tensors = {"target": shard, "grad": grad} | {name: state[name] for name in _COLUMNS if name in state}
        columns, step = {name: [local(tensor)] for name, tensor in tensors.items()}, local(state["step"])
        _updates.early_adam(columns, {**group, "step": step}, self.eps_mode, 1 / self._inner.gain, _rules.undo_adam)
        step.sub_(1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._can_undo = False
