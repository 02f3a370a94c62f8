"""Optimizers that reduce the gradients themselves, and keep a shard of them and of their state on each rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._core.checks import check_choice, check_float
from torchweld._core.collectives import place_in
from torchweld._core.sharding import is_sharded
from torchweld._distributed.bucket import as_shard, own_rows
from torchweld._distributed.reducer import Reducer
from torchweld._engine.masking import Masks
from torchweld._engine.optimizer import FusedOptimizer, check_positive
from torchweld._engine.settings import Group
from torchweld.optim import LAMB, Adam, AdamW


class _Sharded(FusedOptimizer):
    """The engine steps a DTensor in each parameter's place, so its norms and its skips are already global."""

    _in_backward = True
    _reducer: Reducer

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        mesh: Any = None,
        bucket_cap_mb: float = 25.0,
        reduce_dtype: torch.dtype | None = None,
        overlap: bool = True,
        **kwargs: Any,
    ) -> None:
        check_positive("bucket_cap_mb", bucket_cap_mb)
        check_choice("reduce_dtype", reduce_dtype, (None, torch.float32, torch.bfloat16, torch.float16))
        if mesh is not None and getattr(mesh, "ndim", None) not in (1, 2):
            raise ValueError(f"mesh must be a DeviceMesh of shape (shards,) or (replicas, shards), got {mesh}")
        place_in(None)
        super().__init__(params, *args, **kwargs)
        if mesh is None:
            from torch.distributed.device_mesh import DeviceMesh

            world: Any = dist.group.WORLD
            mesh = DeviceMesh.from_group(world, self._params()[0].device.type)
        self._reducer = Reducer(mesh, bucket_cap_mb * 2**20, reduce_dtype)
        self._reducer.overlaps = overlap
        self._reduced: dict[Tensor, Tensor | None] = {}
        self._own_masks: dict[Tensor, Tensor] = {}
        self._reducer.adopt(self._params())

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} cannot be copied or pickled: save its state_dict()")

    def add_param_group(self, param_group: Group) -> None:
        """As torch's. Every rank must call it, and the new parameters take the first rank's values."""
        super().add_param_group(param_group)
        added, params = self.param_groups.pop(), self._params()
        for param in added["params"]:
            check_float("a parameter", param)
            if is_sharded(param):
                raise TypeError("these parameters are DTensors, already sharded: step them with torchweld.optim")
            if param.device != (device := (params or added["params"])[0].device):
                raise ValueError(f"a rank's parameters must be on one device, got {device} and {param.device}")
        self.param_groups.append(added)
        if hasattr(self, "_reducer"):
            self._reducer.adopt(added["params"])

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, backward adds to the parameters' own gradients and sends nothing."""
        before, self._reducer.syncs = self._reducer.syncs, False
        try:
            yield
        finally:
            self._reducer.syncs = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, and also what backward has already sent to the shards."""
        super().zero_grad(set_to_none)
        self._reducer.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As the plain optimizer's. It takes shards, or whole tensors."""
        self._reducer.follow_casts()
        super().load_state_dict(state_dict)

    def _reduce(self) -> dict[Tensor, Tensor | None]:
        """Finishes the reduction, and returns the shards of the mean gradients. Every rank must call it."""
        self._reducer.adopt(self._params())
        return self._reducer.gradients()

    def _target(self, param: Tensor) -> Tensor:
        if param in self._reducer.shards:
            return self._reducer.shards[param]
        return as_shard(param.new_empty(param.numel()), param, self._reducer.mesh)  # A frozen one may load state.

    def _mask(self, param: Tensor, masks: Masks) -> Tensor:
        rows = own_rows(param, self._reducer.mesh)
        # Kept, because it may be a copy, and the kernel holds only its address.
        mask = self._own_masks[param] = masks.of(param)[rows.start : rows.stop].contiguous()
        return mask

    def _gradients(self, params: list[Tensor]) -> list[Any]:
        return list(map(self._reduced.get, params))

    def _gather(self) -> tuple[list[Tensor], list[Tensor], list[bool]]:
        params, grads, present = super()._gather()
        return list(map(self._target, params)), grads, present

    def _step(self) -> None:
        if hasattr(self, "found_inf"):  # Torch's scaler has looked at `param.grad`, which backward leaves empty.
            raise RuntimeError(
                f"{type(self).__name__} unscales and clips in its step: "
                "use torchweld.optim.GradScaler and max_grad_norm, and do not call unscale_"
            )
        reducer, self._reduced = self._reducer, self._reduce()
        for bucket in reducer.buckets:
            bucket.read_weights()
        super()._step()
        reducer.gather_weights()
        reducer.clear()


class ShardedAdam(_Sharded, Adam):  # type: ignore[misc]
    """`torchweld.optim.Adam` whose gradients and state are sharded, for a model that every rank holds whole.

    It takes the place of DDP. Backward takes the gradients from the parameters and averages them over the ranks, and
    `step` uses them up. The arguments not listed here are those of `Adam`.

    Args:
        mesh: A DeviceMesh of shape `(shards,)` or `(replicas, shards)`. By default all ranks hold a shard.
        bucket_cap_mb: Gradients travel in buckets of about this many MiB.
        reduce_dtype: The dtype in which they travel; by default their own. Several backward passes add up in fp32.
        overlap: Send buckets during backward when the model has no collective left to issue in it. Set it to False if
            the model communicates from a tensor hook or by its own sends and receives, which the optimizer cannot see.
    """


class ShardedAdamW(_Sharded, AdamW):  # type: ignore[misc]
    """`torchweld.optim.AdamW`, sharded as `ShardedAdam` is."""


class ShardedLAMB(_Sharded, LAMB):  # type: ignore[misc]
    """`torchweld.optim.LAMB`, sharded as `ShardedAdam` is. Trust ratios are those of whole tensors."""
