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
from torchweld.optim import multi_tensor


class DistributedFusedLAMB(GloballyScaled):
    """Call `set_global_scale`, backward, `complete_reductions` and `step`. A norm that is not finite skips the step.

    The state is split over runs of `dwu_group_size` ranks, or all of them. The other `dwu_` options, and those for
    overlap, fusion and order, are tuning knobs. A rate assigned to `_lr` overrides the groups'. With
    `clip_after_ar=False`, each rank clips its own gradients before they are averaged.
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
        if e5m2_allgather or skip_allgather:
            raise NotImplementedError(
                "e5m2_allgather and skip_allgather are not supported: every step gathers the weights in their own dtype"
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
        self._clip_after_ar, self._reducer.overlaps = clip_after_ar, overlap_reductions
        self.set_is_accumulation_step(False)
        order = None  # Apex then takes that of the first backward.
        if set_param_views_to_flat_buffer:
            order = [param for param in self.parameters() if param.requires_grad]
            order = sorted(order, key=param_order.__getitem__) if param_order else order
        self._flat_layout = FlatLayout(dwu_num_blocks * dwu_num_chunks, dwu_group_size, order)

    def _numbers(self, group: ParamGroup) -> ParamGroup:
        assigned = torch.as_tensor(self._lr, device=self._device)
        return super()._numbers(group) | {"lr": torch.where(assigned.isnan(), group["lr"], assigned)}

    @property
    def _step(self) -> Tensor:
        return self._steps_taken()

    def _lazy_init_stage1(self) -> None:
        """Programs call it before backward, once the model has its final dtype and its trainable parameters."""
        self._reducer.adopt(self.parameters())

    def _lazy_init_stage2(self) -> None:
        """Programs call it after backward, where Apex learns the gradients' order. The order here is fixed."""

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        self._is_accumulation_step = is_accumulation_step
        self._reducer.syncs = self._clip_after_ar and not is_accumulation_step

    def complete_reductions(self) -> None:
        if self._clip_after_ar:
            super().complete_reductions()
        elif not self._reducer.settled:
            own_norm = self._clip_own_gradients()
            super().complete_reductions()
            self._last_norm = own_norm

    def _clip_own_gradients(self) -> Tensor:
        """Returns their norm. If it is not finite, so is that of the average, and every rank skips the step."""
        if self._global_scale is None:
            raise RuntimeError("with clip_after_ar=False, call set_global_scale before complete_reductions")
        grads = [param.grad for param in self.parameters() if param.grad is not None]
        norm = multi_tensor.norm(grads).to(self._device)
        if (limit := self.defaults["max_grad_norm"]) > 0:
            multi_tensor.scale(grads, (limit * self._global_scale / (norm + 1e-6)).clamp(max=1.0), out=grads)
        return norm

    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        return self._scaled_step(closure, grad_scaler, self.defaults["max_grad_norm"] if self._clip_after_ar else 0.0)

    def state_dict(self, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """Format 2, and "step" where Apex's LAMB has it, which is where MLPerf's schedulers look."""
        return super().state_dict(**options) | {"step": self._step}
