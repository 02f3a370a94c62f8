"""LAMB."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import amp_C
from apex import _updates
from apex.optimizers._base import Closure, ListOptimizer, evaluate, refuse_amsgrad
from torchweld._interop import placed_like


class FusedLAMB(ListOptimizer):
    """LAMB, on gradients whose norm over all groups is clipped to `defaults["max_grad_norm"]`.

    Args:
        use_nvlamb: Adapt the rate also in groups with no weight decay.
    """

    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = int(adam_w_mode), set_grad_none, use_nvlamb
        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _update(self, gain: Tensor | float, skip: Tensor | None) -> None:
        stepping, limit = self._stepping(), self.defaults["max_grad_norm"]
        grads = [[placed_like(param.grad, param) for param in params] for _, params in stepping]
        if limit and any(grads):
            norm = _updates.squares(list(itertools.chain(*grads)), gain).sum().sqrt()
            gain = gain * _updates.clip_factor(norm, limit)
        for (group, params), placed in zip(stepping, grads, strict=True):
            self._count_step(group, skip)
            for columns in self._columns_by_precision(params, placed):
                _updates.lamb(columns, group, self.adam_w_mode, self.use_nvlamb, gain, skip)

    @torch._disable_dynamo
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        self._update(1.0, None)
        return loss
