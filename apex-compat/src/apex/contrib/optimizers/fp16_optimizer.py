"""Master weights and loss scaling around an optimizer that is handed its gradients."""

from typing import Any

import torch
from torch import Tensor

from apex._masters import clear_gradients, swap_in_master
from apex.fp16_utils._wrapper import OptimizerWrapper, flat
from apex.fp16_utils.loss_scaler import advance_scale
from torchweld.optim import multi_tensor

_DYNAMIC_KEYS = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer(OptimizerWrapper):
    """For this package's `FusedAdam` and `FusedSGD`. An overflow skips the step even with a static scale."""

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: None = None,
        verbose: bool = True,
    ) -> None:
        if dynamic_loss_args is not None:
            raise ValueError("dynamic_loss_args is not supported; apex.fp16_utils.FP16_Optimizer takes it")
        self.optimizer, self.dynamic_loss_scale, self.verbose = init_optimizer, dynamic_loss_scale, verbose
        self.cur_scale, self.cur_iter = 2**16 if dynamic_loss_scale else static_loss_scale, 0
        self.last_overflow_iter, self.scale_factor, self.scale_window = -1, 2, 1000
        lists = [group["params"] for group in init_optimizer.param_groups]
        self.fp16_groups = list(map(list, lists))
        self.fp32_groups = [[swap_in_master(init_optimizer, params, i) for i in range(len(params))] for params in lists]

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        clear_gradients(flat(self.fp16_groups), set_grads_to_None)

    def backward(self, loss: Tensor) -> None:
        (loss.float() * self.cur_scale).backward()

    def step(self, closure: None = None) -> None:
        if closure is not None:
            raise RuntimeError("this FP16_Optimizer takes no closure; that of apex.fp16_utils does")
        grads = [[param.grad for param in group] for group in self.fp16_groups]
        norms = [float(multi_tensor.norm([grad for grad in group if grad is not None])) for group in grads]
        overflow = not torch.tensor(norms, device="cpu").isfinite().all()
        if not overflow:
            self.optimizer.step(grads=grads, output_params=self.fp16_groups, scale=self.cur_scale, grad_norms=norms)
        if self.dynamic_loss_scale:
            advance_scale(self, overflow)
        else:
            self.cur_iter += 1
        if overflow and self.verbose:
            print(f"Gradient overflow: skipping a step, and the loss scale is {self.cur_scale}")

    def state_dict(self) -> dict[str, Any]:
        names = "dynamic_loss_scale", "cur_scale", "cur_iter", *(_DYNAMIC_KEYS if self.dynamic_loss_scale else ())
        state = {name: getattr(self, name) for name in names}
        return state | {"optimizer_state_dict": self.optimizer.state_dict(), "fp32_groups": self.fp32_groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load(state_dict["optimizer_state_dict"], self.fp32_groups, state_dict["fp32_groups"])
        dynamic = _DYNAMIC_KEYS if state_dict["dynamic_loss_scale"] else ()
        vars(self).update(
            {name: state_dict[name] for name in ("dynamic_loss_scale", "cur_scale", "cur_iter", *dynamic)}
        )
