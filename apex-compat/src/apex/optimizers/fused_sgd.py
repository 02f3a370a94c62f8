"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, required  # type: ignore[attr-defined]

from apex import _updates
from apex.optimizers._base import Closure, ListOptimizer, evaluate
from torchweld._interop import Number, ParamGroup, check_range


class FusedSGD(ListOptimizer):
    """`torch.optim.SGD`. With `wd_after_momentum`, the decay stays out of the momentum."""

    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        check_range("momentum", momentum)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and zero dampening")
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads
        self.set_grad_none, self.most_recent_scale, self.scale_set_by_backward = set_grad_none, 1.0, False
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov})

    def _update(self, group: ParamGroup, params: Sequence[Tensor], scale: Number, **more: Sequence[Tensor]) -> None:
        """A parameter's first step sets its momentum to the gradient, so those go in a launch of their own."""
        fresh = [self.state[param].get("momentum_buffer") is None for param in params]
        columns = self._columns(params, more.get("grad")) | more
        for first_run in set(fresh):
            slots = [slot for slot, is_fresh in enumerate(fresh) if is_fresh == first_run]
            chosen = {name: [column[slot] for slot in slots] for name, column in columns.items()}
            _updates.sgd(chosen, group, first_run, self.wd_after_momentum, 1 / scale)

    @torch._disable_dynamo
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        for group, params in self._stepping():
            self._update(group, params, self.most_recent_scale)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        return loss
