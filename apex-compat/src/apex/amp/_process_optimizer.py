"""Teaches any optimizer to take scaled gradients, to skip a step, and under O2 to keep master weights."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._masters import clear_gradients, copy_into, is_narrow, swap_in_master, take_gradients
from apex.amp._amp_state import _amp_state, master_params, maybe_print
from apex.amp.scaler import LossScaler


@torch.no_grad()
def unscale_into(scaler: LossScaler, moves: Sequence[tuple[Tensor, Tensor | None, Tensor | None]]) -> None:
    """Each move is a parameter, a scaled gradient and an unscaled one. Their true sum becomes the parameter's."""
    alone: list[tuple[Tensor, ...]] = []
    added: list[tuple[Tensor, ...]] = []
    for param, scaled, earlier in moves:
        if scaled is None:
            param.grad = earlier
        elif scaled.is_sparse or (earlier is not None and earlier.is_sparse):
            grad = scaled.to(param.dtype)
            grad = grad.coalesce() if grad.is_sparse else grad
            values = [grad._values() if grad.is_sparse else grad]
            scaler.unscale(values, values)
            param.grad = grad if earlier is None else grad + earlier if earlier.is_sparse else earlier + grad
        elif earlier is None:
            param.grad = scaled if scaled.dtype == param.dtype else torch.empty_like(param)
            alone.append((scaled, param.grad))
        else:
            param.grad = earlier
            added.append((scaled, earlier))
    scaler.unscale([scaled for scaled, _ in alone], [out for _, out in alone])
    sums = [earlier for _, earlier in added]
    scaler.unscale_with_stashed([scaled for scaled, _ in added], sums, sums)


class AmpOptimizerState:
    """An optimizer's `_amp_stash`. Masters are made late, so that weights loaded after `initialize` reach them."""

    def __init__(self, optimizer: Any, master_weights: bool) -> None:
        self._optimizer, self._master_weights = optimizer, master_weights
        self.lazy_init_called = self.params_have_scaled_gradients = self.already_patched = False
        self.all_fp16_params: list[Tensor] = []
        self.all_fp32_from_fp16_params: list[Tensor] = []
        self._earlier: dict[Tensor, Tensor | None] = {}
        self._skip_message = ""

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        """The parameters that the optimizer steps directly."""
        masters = set(self.all_fp32_from_fp16_params)
        return [param for param in master_params(self._optimizer) if param not in masters]

    def make_masters(self) -> None:
        """Also for groups that were added, or parameters that were unfrozen, since the last call."""
        self.lazy_init_called = True
        for group in self._optimizer.param_groups if self._master_weights else ():
            for index, param in enumerate(group["params"]):
                if is_narrow(param):
                    self.all_fp16_params.append(param)
                    self.all_fp32_from_fp16_params.append(swap_in_master(self._optimizer, group["params"], index))

    def masters_to_model(self) -> None:
        copy_into(self.all_fp16_params, self.all_fp32_from_fp16_params)

    def before_backward(self) -> None:
        """Sets the unscaled gradients aside, so that backward's scaled ones stand alone."""
        self.make_masters()
        self._earlier = take_gradients(self.all_fp32_from_fp32_params)
        clear_gradients(self.all_fp16_params, True)

    def after_backward(self, scaler: LossScaler) -> None:
        pairs = zip(self.all_fp16_params, self.all_fp32_from_fp16_params, strict=True)
        moves = [(master, param.grad, master.grad) for param, master in pairs]
        unscale_into(scaler, moves + [(param, param.grad, earlier) for param, earlier in self._earlier.items()])
        self._earlier = {}

    def abandon_backward(self) -> None:
        for param, earlier in self._earlier.items():
            param.grad = earlier
        self._earlier = {}

    def skip_next_step(self, message: str) -> None:
        self.already_patched, self._skip_message = True, message

    def step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        if closure is not None and (self._master_weights or self.already_patched):
            raise RuntimeError("amp does not support closures with master weights, or after an overflow")
        result = None
        if self.already_patched:
            self.already_patched, self._optimizer._opt_called = False, True  # Or schedulers warn of a missing step.
            maybe_print(self._skip_message)
        elif closure is not None:
            return inner(*args, **kwargs)  # The closure runs the model, which needs the casts.
        else:
            with _amp_state.handle._disable_casts():
                result = inner(*args, **kwargs)
                self.masters_to_model()
        clear_gradients(self.all_fp32_from_fp16_params, True)  # The model's zero_grad would miss them.
        return result

    def zero_grad(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.make_masters()
        clear_gradients([*self.all_fp16_params, *self.all_fp32_from_fp16_params], True)
        inner(*args, **kwargs)

    def load_state_dict(self, inner: Callable[..., Any], state_dict: dict[str, Any]) -> None:
        """Torch rounds state to its parameter's dtype, so parameters with no master yet get one for the while."""
        optimizer = self._optimizer
        lists = [group["params"] for group in optimizer.param_groups]
        places = [(params, index, p) for params in lists for index, p in enumerate(params) if is_narrow(p)]
        masters = [swap_in_master(optimizer, params, index) for params, index, _ in places]
        try:
            inner(state_dict)
        finally:
            for (params, index, param), master in zip(places, masters, strict=True):
                params[index] = param
                if master in optimizer.state:
                    optimizer.state[param] = optimizer.state.pop(master)


def intercept(optimizer: Any, name: str, outer: Callable[..., Any]) -> None:
    """Schedulers need `step` to be a bound method, and look on it for their own mark."""
    inner = getattr(optimizer, name)

    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        return outer(inner, *args, **kwargs)

    if hasattr(inner, "_wrapped_by_lr_sched"):
        vars(method)["_wrapped_by_lr_sched"] = True
    setattr(optimizer, name, types.MethodType(method, optimizer))


def process_optimizer(optimizer: Any, master_weights: bool) -> None:
    stash = optimizer._amp_stash = AmpOptimizerState(optimizer, master_weights)
    optimizer._lazy_init_maybe_master_weights = optimizer._amp_lazy_init = stash.make_masters
    optimizer._master_params_to_model_params = stash.masters_to_model
    optimizer._prepare_amp_backward, optimizer._post_amp_backward = stash.before_backward, stash.after_backward
    for name in ("step", "zero_grad", "load_state_dict") if master_weights else ("step",):
        intercept(optimizer, name, getattr(stash, name))
