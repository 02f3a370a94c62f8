"""Master weights and loss scaling around any optimizer."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from apex._masters import clear_gradients, copy_into, is_narrow, swap_in_master, take_gradients
from apex.amp._amp_state import master_params
from apex.amp._process_optimizer import unscale_into
from apex.amp.scaler import LossScaler
from apex.fp16_utils._wrapper import OptimizerWrapper, flat
from torchweld.optim import clip_grad_norm_


class FP16_Optimizer(OptimizerWrapper):
    """Call its `backward(loss)` in place of `loss.backward()`. `dynamic_loss_args` go to amp's `LossScaler`."""

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.loss_scaler = LossScaler("dynamic" if dynamic_loss_scale else static_loss_scale, **dynamic_loss_args or {})
        self.optimizer, self.verbose, self.dynamic_loss_scale = init_optimizer, verbose, dynamic_loss_scale
        self.overflow, self.first_closure_call_this_step = False, True
        lists = [group["params"] for group in init_optimizer.param_groups]
        self.fp16_groups = [list(filter(is_narrow, params)) for params in lists]
        self.fp32_from_fp32_groups = [[p for p in params if p.requires_grad and not is_narrow(p)] for params in lists]
        self.fp32_from_fp16_groups = [
            [swap_in_master(init_optimizer, params, index) for index, param in enumerate(params) if is_narrow(param)]
            for params in lists
        ]
        self.all_fp16_params, self.all_fp32_from_fp16_params = flat(self.fp16_groups), flat(self.fp32_from_fp16_groups)
        self.all_fp32_from_fp32_params = flat(self.fp32_from_fp32_groups)
        self._unscaled: dict[Tensor, Tensor | None] | None = None

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        clear_gradients([*master_params(self), *self.all_fp16_params], set_grads_to_None)
        self._unscaled = None

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        if self._unscaled is None:  # An fp32 parameter's gradient is unscaled in place, so it must not be so twice.
            self._unscaled = take_gradients(self.all_fp32_from_fp32_params)
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        pairs = zip(self.all_fp32_from_fp16_params, self.all_fp16_params, strict=True)
        moves: list[Any] = [(master, param.grad, None) for master, param in pairs]
        moves += [(param, param.grad, (self._unscaled or {}).get(param)) for param in self.all_fp32_from_fp32_params]
        self.loss_scaler.clear_overflow_state()
        unscale_into(self.loss_scaler, moves)
        scale, self._unscaled = self.loss_scale, None
        self.overflow = self.loss_scaler.update_scale()
        if self.loss_scale > scale:  # The model's gradients stay scaled, and a later backward may add to them.
            grads = [param.grad for param in self.all_fp16_params if param.grad is not None]
            self.loss_scaler.unscale(grads, grads, scale_override=scale / self.loss_scale)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        return -1 if self.overflow else clip_grad_norm_(master_params(self), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        return None if self.overflow else [[param.grad for param in group["params"]] for group in self.param_groups]

    def _master_params_to_model_params(self) -> None:
        copy_into(self.all_fp16_params, self.all_fp32_from_fp16_params)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure zeroes the gradients and calls `backward`. It runs again until the scale is low enough."""

        def evaluate() -> Any:
            assert closure is not None
            self._master_params_to_model_params()
            loss = closure()
            while self.overflow:
                if self.loss_scale <= (self.loss_scaler._min_loss_scale or 2.0**-24):
                    raise FloatingPointError("the closure's gradients are not finite at any loss scale")
                loss = closure()
            return loss

        if self.overflow and closure is None:
            if self.verbose:
                print(f"Gradient overflow: skipping a step, and the loss scale is {self.loss_scale}")
            return None
        result = self.optimizer.step() if closure is None else self.optimizer.step(evaluate)
        self._master_params_to_model_params()
        return result

    def state_dict(self) -> dict[str, Any]:
        names = "loss_scaler", "dynamic_loss_scale", "overflow", "first_closure_call_this_step"
        state = {name: getattr(self, name) for name in names}
        return state | {
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load(state_dict["optimizer_state_dict"], self.fp32_from_fp16_groups, state_dict["fp32_from_fp16"])
        self.dynamic_loss_scale, self.overflow = state_dict["dynamic_loss_scale"], state_dict["overflow"]
        scaler = copy.deepcopy(state_dict["loss_scaler"])
        if not isinstance(scaler, LossScaler):  # Before amp's scaler, it held one of this package's.
            options = scaler.cur_scale, getattr(scaler, "scale_factor", 2.0), getattr(scaler, "scale_window", 2000)
            scaler = LossScaler("dynamic" if self.dynamic_loss_scale else scaler.cur_scale, *options)
        self.loss_scaler = scaler
