"""Adagrad."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from apex import _updates
from apex.optimizers._base import Closure, ListOptimizer, evaluate


class FusedAdagrad(ListOptimizer):
    """With `adagrad_w_mode`, the decay is added to the update instead of the gradient."""

    _moments = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode, self.set_grad_none = int(adagrad_w_mode), set_grad_none
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch._disable_dynamo
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        for group, params in self._stepping():
            _updates.adagrad(self._columns(params), group, self.adagrad_w_mode)
        return loss
