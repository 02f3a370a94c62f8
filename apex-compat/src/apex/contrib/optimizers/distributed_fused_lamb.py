"""LAMB with its gradients and state sharded over the ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.optimizer import ParamsT

from apex.contrib.optimizers._sharded import DrivenLAMB, ShardedOptimizer
from apex.optimizers._base import Closure, evaluate
from torchweld._core.collectives import place_in
from torchweld.optim._engine.settings import Group


class DistributedFusedLAMB(ShardedOptimizer):
    """Call `set_global_scale`, backward, `complete_reductions` and `step`. A norm that is not finite skips the step.

    The state is split over runs of `dwu_group_size` ranks, or all of them. The other `dwu_` options, and those for
    overlap, fusion and order, are tuning knobs. A rate assigned to `_lr` overrides the groups'.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        if e5m2_allgather or skip_allgather or not clip_after_ar:
            raise NotImplementedError(
                "e5m2_allgather, skip_allgather and clip_after_ar=False are not supported: "
                "the averaged gradients are clipped, and every step gathers the weights in their own dtype"
            )
        ranks = place_in(None)[1]
        if ranks % (shards := dwu_group_size if dwu_group_size > 0 else ranks):
            raise ValueError(f"dwu_group_size must divide the {ranks} ranks, got {dwu_group_size}")

        def build(groups: list[Group]) -> DrivenLAMB:
            kind = next(self.parameters()).device.type
            mesh = None if shards == ranks else init_device_mesh(kind, (ranks // shards, shards))
            return DrivenLAMB(
                groups, mesh=mesh, precision="master", decoupled_weight_decay=adam_w_mode, always_adapt=use_nvlamb
            )

        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        super().__init__(params, defaults, build)
        self._lr: Tensor | float = torch.full((), math.nan, device=self._device)
        self._global_scale: Tensor | None = None
        self._last_norm: Tensor | None = None

    def _numbers(self, group: Group) -> Group:
        assigned = torch.as_tensor(self._lr, device=self._device)
        return super()._numbers(group) | {"lr": torch.where(assigned.isnan(), group["lr"], assigned)}

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        self._reducer.syncs = not is_accumulation_step

    def set_last_step(self, last_step: bool) -> None:
        """Nothing is started ahead of a step that may not come."""

    def set_global_scale(self, global_scale: Tensor | float) -> None:
        self._global_scale = torch.as_tensor(global_scale, dtype=torch.float32, device=self._device)

    @property
    def global_scale(self) -> Tensor | None:
        return self._global_scale

    @property
    def L2_grad_norm(self) -> Tensor | None:
        """As the last `complete_reductions` found it, still scaled."""
        return self._last_norm

    def complete_reductions(self) -> None:
        self._whole_norm = self._last_norm = self._scaled_norm()

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        loss = evaluate(closure)
        if self._whole_norm is None or closure is not None:
            self.complete_reductions()
        if self._global_scale is not None:
            self._inverse_scale = self._global_scale.reciprocal()
        if self.defaults["max_grad_norm"] > 0 and self._whole_norm is not None:
            self._clipping = self.defaults["max_grad_norm"], self._whole_norm
        self._take_step(None, grad_scaler, always_checks=True)
        return loss
