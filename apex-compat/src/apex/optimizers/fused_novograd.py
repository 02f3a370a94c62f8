"""NovoGrad."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _updates
from apex.optimizers._base import Closure, ListOptimizer, evaluate, refuse_amsgrad
from torchweld._interop import ParamGroup, placed_like


class FusedNovoGrad(ListOptimizer):
    """A group's "exp_avg_sq" is two vectors of running norms: of its 16-bit parameters that have state, and the rest.

    Args:
        reg_inside_moment: Put the division and the decay inside the momentum, as the paper does.
        norm_type: 2, or 0 for the largest magnitude.
        init_zero: Start each norm at zero instead of at the first gradient's.
    """

    _moments = ("exp_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        _updates.novograd_norms([], norm_type)
        self.moment_mode, self.set_grad_none = int(not reg_inside_moment), set_grad_none
        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _first_norm(self, group: ParamGroup, param: Tensor) -> Tensor:
        if group["init_zero"] or param.grad is None:
            return torch.zeros((), device=param.device)
        measured = _updates.novograd_norms([placed_like(param.grad, param)], group["norm_type"])[0].float()
        return measured.sqrt() if group["norm_type"] == 2 else measured

    def _update(self, group: ParamGroup, kind: int) -> None:
        params = [param for param in group["params"] if (param.itemsize != 2) == kind]
        active = [param for param in params if param.grad is not None]
        if not active:
            return
        norms = group["exp_avg_sq"][kind].to(active[0].device)
        known = [param for param in params if "exp_avg" in self.state.get(param, ())] if len(norms) else []
        if len(known) != len(norms):
            raise ValueError(f"the group has {len(norms)} running norms for {len(known)} parameters with state")
        columns = self._columns(active)
        tracked = [param for param in params if "exp_avg" in self.state.get(param, ())]
        if len(tracked) > len(known):
            old = dict(zip(known, norms, strict=True))
            norms = torch.stack([old[param] if param in old else self._first_norm(group, param) for param in tracked])
        group["exp_avg_sq"][kind] = norms
        if len(active) == len(tracked):
            _updates.novograd(columns, group, self.moment_mode, norms)
            return
        slots = [slot for slot, param in enumerate(tracked) if param.grad is not None]
        some = norms[slots]
        _updates.novograd(columns, group, self.moment_mode, some)
        norms[slots] = some

    @torch._disable_dynamo
    def step(self, closure: Closure = None) -> Any:
        loss = evaluate(closure)
        for group, _ in self._stepping():
            self._count_step(group)
            if "exp_avg_sq" not in group:
                group["exp_avg_sq"] = [self._dummy_overflow_buf.new_zeros(0, dtype=torch.float32) for _ in range(2)]
            for kind in range(2):
                self._update(group, kind)
        return loss
