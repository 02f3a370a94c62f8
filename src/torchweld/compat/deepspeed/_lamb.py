"""DeepSpeed's LAMB: the bias correction scales the whole step, and the trust ratio is clamped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._engine.bucket import Bucket, Controls
from torchweld._engine.optimizer import FusedOptimizer, check_range
from torchweld._engine.settings import Group, Number
from torchweld.compat.deepspeed._handed import clipped_scale, handed
from torchweld.optim import LAMB, multi_tensor


class FusedLamb(LAMB):
    """`deepspeed.ops.lamb.FusedLamb`, with its arguments, group keys and state."""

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
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedLamb does not support AMSGrad")
        self.eps_mode = 0 if eps_inside_sqrt else 1
        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm, "max_coeff": max_coeff, "min_coeff": min_coeff,
        }  # fmt: skip
        FusedOptimizer.__init__(self, params, defaults, {"state_dtype": torch.float32})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "eps_mode": self.eps_mode}

    def _reset(self) -> None:
        super()._reset()
        self._handed: dict[Tensor, Tensor] = {}
        self._divisor = 1.0

    def _translated(self, group: Group) -> Group:
        return {
            **group, "bias_correction": "step" if group["bias_correction"] else False, "max_grad_norm": None,
            "eps_inside_sqrt": not self.eps_mode, "decoupled_weight_decay": True, "always_adapt": True,
            "min_trust_ratio": group["min_coeff"], "max_trust_ratio": group["max_coeff"],
        }  # fmt: skip

    def _check_group(self, group: Group) -> None:
        check_range("max_grad_norm", group["max_grad_norm"])
        super()._check_group(self._translated(group))

    def _flags(self, group: Group) -> dict[str, Any]:
        return super()._flags(self._translated(group))

    def _numbers(self, group: Group) -> dict[str, Number]:
        return super()._numbers(self._translated(group))

    def _max_grad_norm(self) -> None:
        return None

    def _gradients(self, params: list[Tensor]) -> list[Any]:
        return list(map(self._handed.get, params))

    def _control(self, controls: Controls, buckets: Any, limit: float | None) -> None:
        super()._control(controls, buckets, limit)
        if self._divisor != 1:
            first: Bucket = buckets[0]
            controls.clip = torch.full((), 1 / self._divisor, dtype=first.dtype, device=first.device)

    @torch._disable_dynamo
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: float = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """Updates every parameter that has a gradient.

        Args:
            grads: Gradients to use in place of the parameters' own: a list, or a list for each group.
            output_params: Laid out alike, tensors that get a copy of the new weights.
            scale: The gradients are divided by it.
            grad_norms: For `max_grad_norm`, the scaled norm that clips each group, or a list with each tensor's.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = handed(self.param_groups, grads, output_params, grad_norms)
        by_divisor: dict[float, dict[Tensor, Tensor]] = {}
        for group, items in zip(self.param_groups, groups, strict=True):
            for item in items:
                divisor = clipped_scale(scale, item.norm, group["max_grad_norm"])
                by_divisor.setdefault(divisor, {})[item.param] = item.grad
        measured = []
        for self._divisor, self._handed in by_divisor.items() or [(1.0, {})]:
            with torch.no_grad():
                self._step()
            measured += self._measured
        self._measured, self._handed = measured, {}
        if copies := [(item.output, item.param) for items in groups for item in items if item.output is not None]:
            multi_tensor.copy_(*zip(*copies, strict=True))
        return loss

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio of each tensor that the last step updated."""
        return [float(ratio) for ratio in self.trust_ratios().values()]

    def state_dict(self) -> dict[str, Any]:
        """The counts are Python integers, as DeepSpeed's are."""
        saved = super().state_dict()
        state = {key: {**entry, "step": int(entry["step"])} for key, entry in saved["state"].items() if entry}
        return {**saved, "state": state}
