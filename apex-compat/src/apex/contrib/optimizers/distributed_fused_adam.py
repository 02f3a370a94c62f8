"""Adam with its gradients and state sharded over the ranks."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import ParamsT

from apex.contrib.optimizers._adam_of_2020 import AdamOf2020
from apex.contrib.optimizers._bucket_shards import whole_from_buckets
from apex.contrib.optimizers._flat_shards import FlatLayout
from apex.contrib.optimizers._global_scale import mesh_of_runs
from apex.contrib.optimizers._sharded import DrivenAdam, ShardedOptimizer
from apex.optimizers._base import Closure, refuse_amsgrad
from fused_adam_cuda import maybe_cast_mt
from torchweld._interop import Group, ParamGroup, check_choice, place_in


@contextlib.contextmanager
def _disable_pre_forward_hook(param: Tensor) -> Iterator[None]:
    """Weights are gathered in the step, so there is no such hook."""
    yield


def _multi_tensor_copy(
    buffers_in: Sequence[Tensor], buffers_out: Sequence[Tensor], dummy_overflow_buf: Tensor | None = None
) -> None:
    for source, destination in zip(buffers_in, buffers_out, strict=True):
        if source.dtype == destination.dtype:
            destination.detach().copy_(source.detach().view(destination.shape))
        else:
            maybe_cast_mt(0, None, [[source], [destination]])


def _mesh(device: torch.device, everyone: Group, shards: Group, replicas: Group) -> DeviceMesh:
    ranks = place_in(everyone)[1]
    shards = shards or everyone or dist.group.WORLD
    if (split := place_in(shards)[1]) * (copies := 1 if replicas is None else place_in(replicas)[1]) != ranks:
        raise ValueError(f"{split} shards times {copies} replicas must make the {ranks} ranks of process_group")
    if copies == 1:
        return DeviceMesh.from_group(shards, device.type)
    rows: list[Any] = [None] * copies
    dist.all_gather_object(rows, dist.get_process_group_ranks(shards), replicas)
    return DeviceMesh.from_group([replicas, shards], device.type, rows, mesh_dim_names=("replicas", "shards"))


class DistributedFusedAdam(AdamOf2020):
    """It averages the gradients itself, so the model takes no DDP wrapper.

    The options for overlap, pipelines, contiguous buffers and NCCL's own buffers are tuning knobs. Weights travel in
    their own dtype whatever `param_sync_dtype` is, and the state lives on the parameters' device.
    """

    dtype, adam_w_mode = torch.float32, True

    class ParameterFragment:
        """Format 1 holds these pickled."""

    class StateBucket:
        """Format 1 holds these pickled."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "DistributedFusedAdam":
        """A call that fits only the signature of 2020 gets that constructor."""
        kinds = DistributedFusedAdamV2, DistributedFusedAdam
        early, late = (inspect.signature(kind.__init__).parameters.keys() for kind in kinds)
        # By position, the eighth was `max_grad_norm` and is `amsgrad`, and the sixth was `eps_inside_sqrt`.
        is_early = kwargs.keys() & (early - late) or (len(args) > 7 and not isinstance(args[7], bool))
        self = super().__new__(DistributedFusedAdamV2 if is_early and cls is DistributedFusedAdam else cls)
        self.eps_mode = int(not any(args[5:6]))
        return self

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = "cuda",
        process_group: Group = None,
        distributed_process_group: Group = None,
        redundant_process_group: Group = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        check_choice("dtype", dtype, (torch.float32, torch.bfloat16))
        if with_scaled_states or capturable:
            raise NotImplementedError("with_scaled_states and capturable are not supported; dtype=torch.bfloat16 is")
        self.dtype, self.adam_w_mode = dtype, adam_w_mode
        masters = "master" if store_params and dtype == torch.float32 else None
        inner = functools.partial(
            DrivenAdam, bucket_cap_mb=bucket_cap_mb, reduce_dtype=grad_sync_dtype or dtype, state_dtype=dtype,
            decoupled_weight_decay=adam_w_mode, precision="remainder" if store_param_remainders else masters,
        )  # fmt: skip

        def build(groups: list[dict[str, Any]]) -> DrivenAdam:
            mesh = _mesh(
                next(self.parameters()).device, process_group, distributed_process_group, redundant_process_group
            )
            return inner(groups, mesh=mesh)

        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, build, average_grad_sync)
        self.overlap_grad_sync, self.overlap_param_sync = overlap_grad_sync, overlap_param_sync
        self.grad_sync_dtype, self.param_sync_dtype = grad_sync_dtype or dtype, param_sync_dtype or dtype
        self.contiguous_param_buffer, self.contiguous_grad_buffer = contiguous_param_buffer, contiguous_grad_buffer
        self.store_params, self.store_param_remainders = store_params, store_param_remainders
        self.with_scaled_states, self.nccl_ub, self.capturable = with_scaled_states, nccl_ub, capturable
        self.average_grad_sync, self.pipeline_size, self.device = average_grad_sync, pipeline_size, self._device
        self.process_group = process_group or dist.group.WORLD
        self.distributed_process_group = distributed_process_group or self.process_group
        self.redundant_process_group = redundant_process_group
        self.process_group_size = place_in(self.process_group)[1]
        self.distributed_rank, self.distributed_size = place_in(self.distributed_process_group)
        self.redundant_size = self.process_group_size // self.distributed_size

    @property
    def overlap_grad_sync(self) -> bool:
        """Whether backward sends the gradients. Programs assign it."""
        return self._reducer.syncs

    @overlap_grad_sync.setter
    def overlap_grad_sync(self, overlaps: bool) -> None:
        self._reducer.syncs = overlaps

    def parameter(self, param_group_id: int, param_id: int) -> Tensor:
        return self.param_groups[param_group_id]["params"][param_id]

    def init_params(self, params: Any = None, dtype: torch.dtype | None = None, **sync_dtypes: Any) -> None:
        """The buckets are laid out already."""
        if dtype not in (None, self.dtype):
            raise NotImplementedError(f"all the state is {self.dtype}; a parameter cannot have {dtype} for its own")

    init_params_bucket = init_params

    def init_param_buffer(self) -> None:
        """Weights are gathered straight into the parameters."""

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        raise NotImplementedError("there is no buffer of whole gradients: let them accumulate in param.grad")

    def grad_sync(self) -> None:
        """Sends the gradients that `no_sync` held back. Every rank must call it."""
        self._reducer.flush()

    def param_sync(self) -> None:
        """Every step ends with it."""

    def unscale_grads(self, *args: Any, inv_scale: Tensor | None = None, grad_scaler: Any = None) -> None:
        """The factor is applied in the step, and to the norms that are asked for before it."""
        if inv_scale is None and grad_scaler is None:
            raise ValueError("unscale_grads needs inv_scale or grad_scaler")
        if inv_scale is not None or grad_scaler.is_enabled():
            factor = grad_scaler._get_scale_async().reciprocal() if inv_scale is None else inv_scale
            self._inverse_scale = torch.as_tensor(factor, device=self._device).reshape(())

    def _unscaled(self, norm: Tensor) -> Tensor:
        return norm if self._inverse_scale is None else norm * self._inverse_scale

    def grad_norm(
        self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        return self._unscaled(self._scaled_norm(parameters, norm_type))

    def clip_grad_norm(
        self, max_norm: float, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Returns the norm. The next step clips, after it has unscaled."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be positive, got {max_norm}")
        norm = self._scaled_norm(parameters, norm_type)
        self._clipping, self._whole_norm = (max_norm, norm), norm if parameters is None else None
        return self._unscaled(norm)

    def step(self, closure: Closure = None, skip_overflow_check: bool = False, *, grad_scaler: Any = None) -> Any:
        """`skip_overflow_check` is a tuning knob of 2020."""
        return (self._step_of_2020 if self._is_of_2020 else self._take_step)(closure, grad_scaler)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "gathered_states" in state_dict or "buckets" in state_dict.get("state", ()):
            mesh = self._reducer.mesh
            shards = mesh.get_group(mesh.ndim - 1)
            state_dict = whole_from_buckets(state_dict, self.param_groups, shards, DistributedFusedAdam)
        super().load_state_dict(state_dict)


class DistributedFusedAdamV2(DistributedFusedAdam):
    """The constructor of 2020. Without `predivide`, the ranks' gradients are summed. The norm is always computed.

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

        def build(groups: list[ParamGroup]) -> DrivenAdam:
            mesh = mesh_of_runs(dwu_group_size, next(self.parameters()).device)
            return DrivenAdam(groups, mesh=mesh, precision="master")

        defaults = {
            "lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }  # fmt: skip
        ShardedOptimizer.__init__(self, params, defaults, build, predivide)
        self.eps_mode, self._reducer.syncs = int(not eps_inside_sqrt), overlap_reductions
        self._flat_layout = FlatLayout(dwu_num_blocks * dwu_num_chunks, dwu_group_size, list(self.parameters()))
