"""The earlier Adam, whose bias correction scales the whole step and whose count is each parameter's own."""

import collections
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from apex import _updates
from apex.optimizers._base import Closure, ListOptimizer, evaluate, refuse_amsgrad
from torchweld._interop import clipped_scale, handed


class FusedAdam(ListOptimizer):
    """`use_mt` is a tuning knob, and `amp_scale_adjustment` belongs to an amp that no longer exists."""

    _counts_in_group = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        if amp_scale_adjustment != 1:
            raise ValueError("amp_scale_adjustment is not supported: amp hands over unscaled gradients")
        self.eps_mode = 0 if eps_inside_sqrt else 1
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm})

    @torch._disable_dynamo
    def step(
        self, closure: Closure = None, grads: Any = None, output_params: Any = None, scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:  # fmt: skip
        """`grads` and `output_params` are a list, or one for each group. `grad_norms` are still scaled."""
        loss, groups = evaluate(closure), handed(self.param_groups, grads, output_params, grad_norms)
        for group, items in zip(self.param_groups, groups, strict=True):
            alike = collections.defaultdict(list)
            for item in items:
                state = self._state_of(item.param)
                state["step"] = int(state.get("step", 0)) + 1
                divisor = clipped_scale(scale, item.norm, group["max_grad_norm"])
                alike[state["step"], divisor, item.output is not None].append(item)
            for (step, divisor, copies), chosen in alike.items():
                params, chosen_grads, outputs, _ = zip(*chosen, strict=True)
                columns = self._columns(params, chosen_grads) | ({"copy": outputs} if copies else {})
                _updates.early_adam(columns, {**group, "step": step}, self.eps_mode, divisor)
        return loss
