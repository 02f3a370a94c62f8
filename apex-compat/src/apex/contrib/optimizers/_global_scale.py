"""The sharded optimizers' first interface: `set_global_scale`, backward, `complete_reductions` and `step`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from apex.contrib.optimizers._sharded import ShardedOptimizer
from apex.optimizers._base import Closure, evaluate
from torchweld._interop import place_in


def mesh_of_runs(dwu_group_size: int, device: torch.device) -> DeviceMesh | None:
    """The state is split over runs of `dwu_group_size` ranks, or all of them."""
    ranks = place_in(None)[1]
    if ranks % (shards := dwu_group_size if dwu_group_size > 0 else ranks):
        raise ValueError(f"dwu_group_size must divide the {ranks} ranks, got {dwu_group_size}")
    return None if shards == ranks else init_device_mesh(device.type, (ranks // shards, shards))


class GloballyScaled(ShardedOptimizer):
    _global_scale: Tensor | float | None = None
    _last_norm: Any = None

    def set_last_step(self, last_step: bool) -> None:
        """Nothing is started ahead of a step that may not come."""

    def set_global_scale(self, global_scale: Tensor | float) -> None:
        self._global_scale = global_scale

    @property
    def global_scale(self) -> Tensor | float | None:
        return self._global_scale

    @property
    def L2_grad_norm(self) -> Any:
        """As the last `complete_reductions` found it, still scaled."""
        return self._last_norm

    def complete_reductions(self) -> None:
        self._whole_norm = self._last_norm = self._scaled_norm()

    def _scaled_step(self, closure: Closure, scaler: Any, max_grad_norm: float) -> Any:
        """A norm that is not finite skips it."""
        loss = evaluate(closure)
        if self._whole_norm is None or closure is not None:
            self.complete_reductions()
        if self._global_scale is not None:
            self._inverse_scale = 1 / torch.as_tensor(self._global_scale, dtype=torch.float32, device=self._device)
        if max_grad_norm > 0 and self._whole_norm is not None:
            self._clipping = max_grad_norm, self._whole_norm
        self._take_step(None, scaler, always_checks=True)
        return loss
