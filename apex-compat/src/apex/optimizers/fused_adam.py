"""Adam and AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import amp_C
from apex import _updates
from apex.optimizers._base import MASTER, Closure, ListOptimizer, evaluate, refuse_amsgrad


class FusedAdam(ListOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam.

    Args:
        capturable: Keep the rate and the step count on the device, for CUDA graphs and a `GradScaler` with no sync.
        master_weights: Keep fp32 weights for 16-bit parameters, under the state key "master_param".
    """

    # Subclasses with a `step` of their own call these.
    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_C.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_C.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none
        self.capturable = self._step_supports_amp_scaling = capturable
        self.master_weights = master_weights
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})

    def _keeps_master(self, param: Tensor) -> bool:
        return self.master_weights and param.itemsize == 2

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        def master(param: Tensor) -> Tensor | None:
            return self._state_of(param).get(MASTER, param) if self.master_weights else None

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    @torch._disable_dynamo
    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: Any = None,
    ) -> Any:
        if any(argument is not None for argument in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam.step takes no grads, output_params, scale or grad_norms; "
                "apex.contrib.optimizers.FusedAdam does"
            )
        loss, stepping = evaluate(closure), self._stepping()
        gain, skip = self._scaling(grad_scaler) if self.capturable else (1.0, None)
        for group, params in stepping:
            self._count_step(group, skip)
            for columns in self._columns_by_precision(params):
                _updates.adam(columns, group, self.adam_w_mode, gain, skip)
        return loss
