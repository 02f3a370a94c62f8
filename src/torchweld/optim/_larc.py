"""Layer-wise adaptive rate control around any optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchweld._engine.bucket import Bucket, Member
from torchweld._engine.optimizer import FusedOptimizer, check_positive, check_range
from torchweld._engine.rule import Flags
from torchweld._engine.settings import Group, Number


# The gradient is what LARC writes, so it is the target, and the weight comes as state.
def _larc_norms(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (state[0] * state[0], g * g), ()


def _larc(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    weight_norm, grad_norm = torch.sqrt(t[0]), torch.sqrt(t[1])
    rate = h.trust_coefficient * weight_norm / (grad_norm + h.weight_decay * weight_norm + h.eps)
    if on.clip:
        rate = torch.where(rate < h.lr, rate / h.lr, 1.0)
    g = torch.where((weight_norm != 0) & (grad_norm != 0), (g + h.weight_decay * state[0]) * rate, g)
    return -g if on.maximize else g, ()


def _of_the_inner_optimizer(name: str) -> Any:
    """Lightning tells an optimizer by a protocol, and since Python 3.12 protocols do not see `__getattr__`."""
    return property(
        lambda larc: getattr(larc.optimizer, name),
        lambda larc, value: setattr(larc.optimizer, name, value),
        doc=f"The inner optimizer's `{name}`.",
    )


class LARC(FusedOptimizer):
    """Wraps an optimizer, ours or torch's, and limits each tensor's step to a share of its norm.

    Each gradient is rewritten in place as `(grad + weight_decay * weight) * rate`, and the inner optimizer then steps
    with no decay of its own. `rate` is `trust_coefficient * ‖weight‖ / (‖grad‖ + weight_decay * ‖weight‖ + eps)`. The
    groups, state and state dict are the inner optimizer's.

    Args:
        optimizer: The inner optimizer, with no `max_grad_norm` of its own. It must not be a sharded one.
        trust_coefficient: The share of a tensor's norm that a step may be.
        clip: Use `min(rate / lr, 1)`, so that a step is never longer than without LARC. False gives LARS.
        eps: Added to the divisor of `rate`.
        max_grad_norm: Clip the gradients' global norm first.
    """

    _masks_in_its_pass = False
    param_groups, state, defaults = map(_of_the_inner_optimizer, ("param_groups", "state", "defaults"))
    optimizer: Optimizer
    trust_coefficient: float
    clip: bool
    eps: float
    max_grad_norm: float | None

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"LARC wraps an optimizer, got {type(optimizer).__name__}")
        if getattr(optimizer, "_in_backward", False):
            raise ValueError(f"LARC rewrites gradients, but this {type(optimizer).__name__} takes them during backward")
        if any(group.get("max_grad_norm") for group in optimizer.param_groups):
            raise ValueError("give max_grad_norm to LARC: the inner optimizer would clip gradients already adapted")
        check_positive("trust_coefficient", trust_coefficient)
        check_positive("max_grad_norm", max_grad_norm)
        check_range("eps", eps)
        self.__setstate__(
            {"optimizer": optimizer, "trust_coefficient": trust_coefficient, "clip": clip, "eps": eps}
            | {"max_grad_norm": max_grad_norm}
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("optimizer", "trust_coefficient", "clip", "eps", "max_grad_norm")
        }

    @property
    def _takes_scale(self) -> bool:  # type: ignore[override]
        return getattr(self.optimizer, "_step_supports_amp_scaling", False)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group to the inner optimizer."""
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the inner optimizer's state dict."""
        self.optimizer.load_state_dict(state_dict)

    def _step(self) -> None:
        super()._step()
        inner: Any = self.optimizer
        if self._skipped is not None and self._takes_scale:
            inner.found_inf = self._skipped.float()
        try:
            _without_decay(inner, inner.step)
        finally:
            vars(inner).pop("found_inf", None)

    def _max_grad_norm(self) -> float | None:
        return self.max_grad_norm

    def _written(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        return grads

    def _conform(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        grads = super()._conform(params, grads)
        for param, grad in zip(params, grads, strict=True):
            if param.grad is not grad:  # A DTensor that had to be redistributed.
                param.grad = grad
        return grads

    def _group_flags(self, group: Group) -> dict[str, Any]:
        return {"maximize": bool(group.get("maximize")), "clip": self.clip}

    def _numbers(self, group: Group) -> dict[str, Number]:
        own = {"trust_coefficient": self.trust_coefficient, "eps": self.eps}
        return {"lr": group["lr"], "weight_decay": group.get("weight_decay", 0.0), **own}

    def _member(self, slot: int, param: Tensor, grad: Tensor, group: Group, flags: dict[str, Any]) -> Member:
        return Member(slot, {"target": param, "grad": grad}, flags=Flags(**flags))

    def _update(self, bucket: Bucket) -> None:
        sums = bucket.measure(_larc_norms, 2, state=["target"])
        bucket.update(_larc, target="grad", state=["target"], sums=sums, flags=bucket.flags)


def _without_decay(optimizer: Optimizer, step: Callable[[], Any]) -> None:
    if isinstance(optimizer, FusedOptimizer):
        optimizer._decay_is_external = True
        try:
            step()
        finally:
            del optimizer._decay_is_external
        return
    decays = [(group, group["weight_decay"]) for group in optimizer.param_groups if "weight_decay" in group]
    try:
        for group, _ in decays:
            dict.__setitem__(group, "weight_decay", 0.0)  # Unseen by a graph's watch on the group.
        step()
    finally:
        for group, decay in decays:
            dict.__setitem__(group, "weight_decay", decay)
