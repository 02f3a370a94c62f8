"""LAMB with its gradients and state sharded over the ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex.contrib.optimizers._flat_shards import FlatLayout
from apex.contrib.optimizers._global_scale import GloballyScaled, mesh_of_runs
from apex.contrib.optimizers._sharded import DrivenLAMB
from apex.optimizers._base import Closure
from torchweld._interop import ParamGroup


class DistributedFusedLAMB(GloballyScaled):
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

        def build(groups: list[ParamGroup]) -> DrivenLAMB:
            mesh = mesh_of_runs(dwu_group_size, next(self.parameters()).device)
            return DrivenLAMB(
                groups, mesh=mesh, precision="master", decoupled_weight_decay=adam_w_mode, always_adapt=use_nvlamb
            )

        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        super().__init__(params, defaults, build)
        self._lr: Tensor | float = torch.full((), math.nan, device=self._device)
        order = None  # Apex then takes that of the first backward.
        if set_param_views_to_flat_buffer:
            order = [param for param in self.parameters() if param.requires_grad]
            order = sorted(order, key=param_order.__getitem__) if param_order else order
        self._flat_layout = FlatLayout(dwu_num_blocks * dwu_num_chunks, dwu_group_size, order)

    def _numbers(self, group: ParamGroup) -> ParamGroup:
        assigned = torch.as_tensor(self._lr, device=self._device)
        return super()._numbers(group) | {"lr": torch.where(assigned.isnan(), group["lr"], assigned)}

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        self._reducer.syncs = not is_accumulation_step

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        return self._scaled_step(closure, grad_scaler, self.defaults["max_grad_norm"])
