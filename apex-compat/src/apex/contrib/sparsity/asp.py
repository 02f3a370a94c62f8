"""Automatic sparsity. The masks are buffers of the model, under Apex's keys."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from apex._masters import copy_into
from apex.amp._process_optimizer import intercept
from apex.contrib.sparsity._permutation import InputRecorder, reorder_channels
from apex.contrib.sparsity.sparse_masklib import PATTERNS, create_mask
from torchweld._interop import check_choice, zero_masked_

_WEIGHT_NAMES: dict[type[nn.Module], Sequence[str]] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d), ("weight",)),
    nn.MultiheadAttention: ("q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_weight"),
}


class _Pruned(NamedTuple):
    """Tensors are looked up on each use, since moving a module replaces its buffers."""

    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, f"__{self.name}_mma_mask")

    @property
    def removed(self) -> Tensor | None:
        return getattr(self.module, f"__{self.name}_mma_pruned_p", None)


@dataclasses.dataclass
class _Job:
    model: nn.Module
    weights: list[_Pruned]
    calculate_mask: Callable[[Tensor], Tensor]
    verbosity: int
    recorder: tuple[InputRecorder, Any] | None  # With its hook, until the channels have been reordered.
    optimizers: list[Any] = dataclasses.field(default_factory=list)

    def masters(self) -> dict[Tensor, Tensor]:
        holders = [getattr(optimizer, "_amp_stash", optimizer) for optimizer in self.optimizers]
        return {
            param: master
            for holder in holders
            if hasattr(holder, "all_fp32_from_fp16_params")
            for param, master in zip(holder.all_fp16_params, holder.all_fp32_from_fp16_params, strict=True)
        }

    def apply_masks(self, to_gradients: bool = False) -> None:
        masters = self.masters()
        pairs: list[Any] = [(item.weight, item.mask) for item in self.weights]
        pairs += [(masters[weight], mask) for weight, mask in pairs if weight in masters]
        if to_gradients:
            pairs = [(weight.grad, mask) for weight, mask in pairs if weight.grad is not None]
        zero_masked_([tensor for tensor, _ in pairs], [mask for _, mask in pairs])

    def step(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.apply_masks(to_gradients=True)
        result = inner(*args, **kwargs)
        self.apply_masks()
        return result

    def make_dense(self) -> None:
        sparse = [item for item in self.weights if not item.mask.all()]
        if any(item.removed is None for item in sparse):
            raise RuntimeError("the pruned values were not kept: pass allow_recompute_mask=True")
        masters = self.masters()
        for item in sparse:
            removed: Any = item.removed
            for weight in (item.weight, masters.get(item.weight)):
                if weight is not None:
                    weight.copy_(weight.where(item.mask, removed.to(weight)))
            item.mask.fill_(True)
            removed.zero_()


class ASP:
    """The methods work on the model last given to `init_model_for_pruning`."""

    _job: ClassVar[_Job | None] = None

    @classmethod
    def _current(cls) -> _Job:
        if cls._job is None:
            raise RuntimeError("call ASP.init_model_for_pruning first")
        return cls._job

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Collection[type[nn.Module]] = tuple(_WEIGHT_NAMES),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type[nn.Module], Sequence[str]] | None = None,
        allow_permutation: bool = True,
    ) -> None:
        """Adds masks of ones to the weights whose outputs come in eights and inputs in sixteens."""
        if isinstance(mask_calculator, str):
            check_choice("mask_calculator", mask_calculator, PATTERNS)
            mask_calculator = functools.partial(create_mask, pattern=mask_calculator)
        known = {**_WEIGHT_NAMES, **(custom_layer_dict or {})}
        kinds = (*whitelist, *(custom_layer_dict or ()))
        if unknown := [kind.__name__ for kind in kinds if not issubclass(kind, tuple(known))]:
            raise ValueError(f"custom_layer_dict must name the weights of {', '.join(unknown)}")
        if cls._job is not None and cls._job.model is model:
            raise RuntimeError("ASP has this model already")
        weights = []
        for path, module in model.named_modules():
            allowed = path not in disallowed_layer_names and (
                allowed_layer_names is None or path in allowed_layer_names
            )
            if not (allowed and isinstance(module, kinds)):
                continue
            names = next(known[kind] for kind in type(module).__mro__ if kind in known)
            for name, weight in module.named_parameters(recurse=False):
                if name not in names or not weight.requires_grad:
                    continue
                if weight.dim() < 2 or weight.shape[0] % 8 or weight.shape[1] % 16:
                    if verbosity >= 1:
                        print(f"[ASP] {path}.{name} stays dense, since its shape is {tuple(weight.shape)}")
                    continue
                module.register_buffer(f"__{name}_mma_mask", torch.ones_like(weight, dtype=torch.bool))
                if allow_recompute_mask:
                    module.register_buffer(f"__{name}_mma_pruned_p", torch.zeros_like(weight, device="cpu"))
                weights.append(_Pruned(module, name))
        cls._job, recorder = _Job(model, weights, mask_calculator, verbosity, None), InputRecorder()
        if allow_permutation and weights:
            cls._job.recorder = recorder, cls._unwrapped(model).register_forward_pre_hook(recorder, with_kwargs=True)

    @staticmethod
    def _unwrapped(model: Any) -> nn.Module:
        return model.module if type(model).__name__.endswith("DataParallel") else model

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return cls._job is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """Each step then masks the gradients before it, and the weights and amp's masters after it."""
        job = cls._current()
        job.optimizers.append(optimizer)
        intercept(optimizer, "step", job.step)

    @classmethod
    @torch.no_grad()
    def compute_sparse_masks(cls) -> None:
        job = cls._current()
        job.make_dense()
        if job.recorder is not None:
            (recorder, hook), job.recorder = job.recorder, None
            hook.remove()
            report = reorder_channels(cls._unwrapped(job.model), [item.weight for item in job.weights], recorder)
            if report is not None and report.permuted:
                copy_into(list(job.masters().values()), list(job.masters()))
            if report is not None and job.verbosity >= 2:
                print(f"[ASP] {report}")
        for item in job.weights:
            item.mask.copy_(job.calculate_mask(item.weight))
            if item.removed is not None:
                item.removed.copy_(item.weight.masked_fill(item.mask, 0.0))
        job.apply_masks()
        if job.verbosity >= 2:
            print(f"[ASP] Pruned {len(job.weights)} weights")

    @classmethod
    @torch.no_grad()
    def restore_pruned_weights(cls) -> None:
        cls._current().make_dense()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        return cls._job is not None and any(not item.mask.all() for item in cls._job.weights)

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Any) -> None:
        cls.init_model_for_pruning(model, verbosity=2, whitelist=[nn.Linear, nn.Conv2d, nn.MultiheadAttention])
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()
