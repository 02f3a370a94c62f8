"""LAMB with fp32 master weights, and a step that a CUDA graph can capture."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.optimizers._base import MASTER, Closure, evaluate
from apex.optimizers.fused_lamb import FusedLAMB
from torchweld._interop import ParamGroup


class FusedMixedPrecisionLamb(FusedLAMB):
    """Parameters of `reduced_precision_dtype` get fp32 masters, under the state key "master_param"."""

    capturable = _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        self._first_step, self._master_dtype = step, reduced_precision_dtype or torch.float32
        super().__init__(
            params, lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging, True,
            max_grad_norm, use_nvlamb,
        )  # fmt: skip

    @property
    def reduced_precision_dtype(self) -> torch.dtype | None:
        return self._master_dtype if self._master_dtype.itemsize == 2 else None

    @reduced_precision_dtype.setter
    def reduced_precision_dtype(self, dtype: torch.dtype | None) -> None:
        self._master_dtype = dtype or torch.float32

    @property
    def param_groups_full_precision(self) -> list[dict[str, list[Tensor | None]]]:
        """Each parameter's master, or None if it has none."""

        def master(param: Tensor) -> Tensor | None:
            return self._state_of(param)[MASTER] if self._keeps_master(param) else None

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    def _place_counters(self, group: ParamGroup) -> None:
        group.setdefault("step", self._first_step)
        super()._place_counters(group)

    def _keeps_master(self, param: Tensor) -> bool:
        return param.dtype == self.reduced_precision_dtype

    @torch._disable_dynamo
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        loss = evaluate(closure)
        self._update(*self._scaling(grad_scaler))
        return loss
