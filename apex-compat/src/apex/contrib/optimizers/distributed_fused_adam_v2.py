"""The constructor of 2020, which `DistributedFusedAdam`, V2 and V3 shared."""

from torch.optim.optimizer import ParamsT

from apex.contrib.optimizers._flat_shards import FlatLayout
from apex.contrib.optimizers._global_scale import mesh_of_runs
from apex.contrib.optimizers._sharded import DrivenAdam, ShardedOptimizer
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers._base import refuse_amsgrad
from torchweld._engine.settings import Group


class DistributedFusedAdamV2(DistributedFusedAdam):
    """Without `predivide`, the ranks' gradients are summed. The norm is always computed.

    The state is split over runs of `dwu_group_size` ranks, or all of them. The other `dwu_` options, and those for
    pipelines, flattening and reverting, are tuning knobs.
    """

    _is_of_2020 = True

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
        overlap_reductions: bool = True,
        full_pipeline: bool = True,
        compute_L2_grad_norm: bool = False,
        distributed_weight_update: int = 0,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        revert_method: int = 1,
        flat_mt: bool = False,
        dwu_num_chunks: int = 4,
        predivide: bool = True,
        e5m2_allgather: bool = False,
        do_not_flatten_model: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        if e5m2_allgather or amp_scale_adjustment != 1:
            raise NotImplementedError(
                "e5m2_allgather and amp_scale_adjustment are not supported: "
                "weights are gathered in their own dtype, and the scale is that of set_global_scale"
            )

        def build(groups: list[Group]) -> DrivenAdam:
            mesh = mesh_of_runs(dwu_group_size, next(self.parameters()).device)
            return DrivenAdam(groups, mesh=mesh, precision="master")

        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        ShardedOptimizer.__init__(self, params, defaults, build, predivide)
        self.eps_mode, self._reducer.syncs = int(not eps_inside_sqrt), overlap_reductions
        self._flat_layout = FlatLayout(dwu_num_blocks * dwu_num_chunks, dwu_group_size, list(self.parameters()))
