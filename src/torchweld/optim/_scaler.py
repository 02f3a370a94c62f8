"""Dynamic loss scaling with hysteresis."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import OptState

from torchweld._core.collectives import Group
from torchweld._engine.optimizer import FusedOptimizer


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler` that can ride out a few overflows before it lowers the scale.

    Our optimizers find overflow themselves, in the pass that clipping shares. That saves torch's own pass, which reads
    and rewrites every gradient.

    Args:
        hysteresis: The scale is lowered from this many overflows in a row. Each one still skips its step.
        process_group: Ranks that must keep one scale though they hold different parameters, such as sharded tables.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        hysteresis: int = 1,
        process_group: Group = None,
    ) -> None:
        if not isinstance(hysteresis, int) or hysteresis < 1:
            raise ValueError(f"hysteresis must be an integer of at least 1, got {hysteresis}")
        super().__init__(device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._hysteresis, self._process_group = hysteresis, process_group
        self._overflows = torch.zeros((), dtype=torch.int32, device="cpu")  # In a row. It moves to the scale's device.

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        fused = isinstance(optimizer, FusedOptimizer) and optimizer._step_supports_amp_scaling
        fused = fused and getattr(optimizer, "_finds_overflow_itself", False)
        if not self._enabled or not fused or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is not OptState.READY:
            return super().step(optimizer, *args, **kwargs)
        scale, _ = self._check_scale_growth_tracker("step")
        vars(optimizer).update(grad_scale=scale, _finds_overflow=True)
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["_finds_overflow"]
        skipped = vars(optimizer)["_skipped"]
        found = torch.zeros_like(scale) if skipped is None else skipped.float()
        record.update(stage=OptState.STEPPED, found_inf_per_device={found.device: found})
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled or new_scale is not None or (self._hysteresis == 1 and self._process_group is None):
            super().update(new_scale)
            return
        scale, _ = self._check_scale_growth_tracker("update")
        records = self._per_optimizer_states.values()
        flags = [flag.to(scale.device) for record in records for flag in record["found_inf_per_device"].values()]
        if self._process_group is not None:
            flags = [sum(flags, torch.zeros_like(scale))]
            dist.all_reduce(flags[0], group=self._process_group)
            self._per_optimizer_states[id(self)]["found_inf_per_device"] = {scale.device: flags[0]}
        before = scale.clone()
        super().update()
        overflowed = sum(flags) != 0
        if self._overflows.device != scale.device:
            self._overflows = torch.full_like(scale, int(self._overflows), dtype=torch.int32)
        self._overflows.add_(1).mul_(overflowed)
        scale.copy_(torch.where(overflowed & (self._overflows < self._hysteresis), before, scale))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and {**state, "hysteresis": self._hysteresis, "overflows": int(self._overflows)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hysteresis = state_dict.get("hysteresis", self._hysteresis)
        self._overflows.fill_(state_dict.get("overflows", 0))
