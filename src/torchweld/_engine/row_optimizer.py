"""The base of the optimizers that update only the rows of an embedding table that a batch used."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchweld._core.checks import check_choice, check_float
from torchweld._core.precision import compute_dtype
from torchweld._core.sharding import is_sharded
from torchweld._engine import in_backward as fused
from torchweld._engine.optimizer import FusedOptimizer, check_range
from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rows import update_rows
from torchweld._engine.rule import Flags, Rule
from torchweld._engine.settings import Group


class RowOptimizer(FusedOptimizer):
    """A subclass gives `_rule`, `_check`, `_slots`, `_flags` and `_numbers`."""

    _rule: ClassVar[Rule]
    _masks_in_its_pass = False
    _finds_overflow_itself = False
    _in_backward = False
    _grad_scaler: Any = None
    _missed_scaler = False  # The last update in backward knew of no scaler.

    def __init__(
        self, params: Any, defaults: Group, precision: str | None, in_backward: bool, grad_scaler: Any
    ) -> None:
        if grad_scaler is not None and not (in_backward and isinstance(grad_scaler, torch.amp.GradScaler)):
            raise ValueError("grad_scaler must be a GradScaler, and goes with in_backward=True")
        self._in_backward, self._grad_scaler = in_backward, grad_scaler
        self._reset()
        Optimizer.__init__(self, params, {**defaults, "precision": precision, "state_dtype": torch.float32})

    def _check_group(self, group: Group) -> None:
        check_range("lr", group["lr"])
        check_choice("precision", group["precision"], (None, "stochastic"))
        self._check(group)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        params = self.param_groups[-1]["params"]
        if any(map(is_sharded, params)):
            self.param_groups.pop()
            raise TypeError(f"{type(self).__name__} does not take DTensors: shard tables with ShardedEmbeddingTables")
        if bad := [param for param in params if param.dim() != 2 or not param.is_floating_point()]:
            self.param_groups.pop()
            check_float("a parameter", bad[0])
            raise ValueError(f"{type(self).__name__} takes tables of [rows, width], got shape {tuple(bad[0].shape)}")
        for param in params:
            fused.release(param)
            if self._in_backward:
                fused.attach(self, param)

    def __del__(self) -> None:
        if self._in_backward:
            fused.abandon(self)

    def _max_grad_norm(self) -> None:
        return None

    def _group_flags(self, group: Group) -> dict[str, Any]:
        return {"precision": group["precision"], "maximize": bool(group["maximize"]), **self._flags(group)}

    def _step(self) -> None:
        """Gradients of lookups that are not fused, or from any other use of a table."""
        work = [(row, param) for row, group in enumerate(self.param_groups) for param in group["params"]]
        work = [(row, param) for row, param in work if param.grad is not None]
        if any(not param.grad.is_sparse or param.grad.sparse_dim() != 1 for _, param in work):
            raise RuntimeError(f"{type(self).__name__} takes sparse gradients: give the lookup sparse=True")
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        missed_scaler, self._missed_scaler = self._missed_scaler, False
        if scale is not None and missed_scaler:
            raise RuntimeError(
                f"{type(self).__name__} has updated its tables in backward without unscaling the gradients, and the "
                "update was too large: pass it the scaler as grad_scaler"
            )
        for row, param in work:
            gradient = RowGradient(param.grad._indices()[0], param.grad._values())
            self._update_rows(param, row, gradient, scale, skip if isinstance(skip, Tensor) else None)

    @torch.no_grad()
    def _update_in_backward(self, param: Tensor, gradient: RowGradient) -> None:
        groups = enumerate(self.param_groups)
        row = next(row for row, group in groups if any(param is member for member in group["params"]))
        scaler, scale, skip = fused.scaler_of_this_backward() or self._grad_scaler, None, None
        self._missed_scaler = scaler is None
        if scaler is not None and scaler.is_enabled():
            scale, _ = scaler._check_scale_growth_tracker("backward")
            skip = (gradient.values.sum(dtype=compute_dtype(gradient.values.dtype)) * 0 != 0).float()
            # Under a key of its own, which `scaler.step` does not overwrite and `scaler.update` reads.
            found = scaler._per_optimizer_states[id(param)]["found_inf_per_device"]
            found[skip.device] = skip + found.get(skip.device, 0)
        self._update_rows(param, row, gradient, scale, skip)

    def _update_rows(
        self, param: Tensor, row: int, gradient: RowGradient, scale: Tensor | None, skip: Tensor | None
    ) -> None:
        group, device = self.param_groups[row], param.device
        state = self._complete_state(param, group)
        step, skip = state.pop("step"), None if skip is None else skip.reshape(()).to(device)
        step += 1 if skip is None else skip == 0
        self._refresh_settings()
        flags = Flags(**self._group_flags(group))
        numbers = self._settings.table(device, compute_dtype(param.dtype))[row]
        unscale = None if scale is None else scale.reshape(()).to(device).reciprocal()
        moments, names = tuple(state.values()), self._settings.names
        update_rows(gradient, RowUpdate(type(self)._rule, flags, param, moments, step, numbers, names, unscale, skip))
