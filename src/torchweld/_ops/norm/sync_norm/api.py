"""Synchronized batch norm: the module and its converter."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from torchweld._core.backend import use_kernels
from torchweld._core.collectives import Group, has_ranks, place_in
from torchweld._core.library import distinct
from torchweld._core.portable import keyword_only, refuse_scripting
from torchweld._ops.norm.channel_norm.api import Activated, BatchNorm2d, batch_norm, check_batch_norm, run_batch_norm
from torchweld._ops.norm.channel_norm.autograd import Form, gapless
from torchweld._ops.norm.channel_norm.reference import apply
from torchweld._ops.norm.sync_norm import reference
from torchweld._ops.norm.sync_norm.autograd import SyncNorm, moments_over_ranks

_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats")
_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class SyncBatchNorm(Activated, torch.nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` on any device, with torch's arguments and state.

    Ranks may differ in batch and image size, and may have no values at all. The weight's and the bias's gradients are
    this rank's part, like those of every other layer. `norm(input, residual=residual)` adds the residual before the
    activation.

    Args:
        activation: One of `bias_activation`'s. With a residual, "relu" or "identity".
    """

    __prepare_scriptable__ = refuse_scripting

    @keyword_only("residual")
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        together = self.training and has_ranks() and place_in(self.process_group)[1] > 1
        return run_batch_norm(self, input, residual, self.activation, self._over_ranks if together else batch_norm)

    def _over_ranks(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        residual: Tensor | None,
        activation: str,
    ) -> Tensor:
        check_batch_norm(input, running_mean, running_var, weight, bias, training, eps, residual, activation)
        input, form, group = gapless(input), Form(eps, activation, input.dtype, True), self.process_group
        if use_kernels(input):
            moments = moments_over_ranks(input, running_mean, running_var, momentum, group)
            return SyncNorm.apply(*distinct(input, residual, weight, bias), *moments, form, group)
        mean, variance = reference.moments_over_ranks(input, running_mean, running_var, momentum, group)
        return apply(input, residual, None, weight, bias, mean, variance, *form[:3])

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Group = None) -> torch.nn.Module:
        """Replaces torch's batch norms and ours, keeping their parameters, statistics and activations.

        A subclass with a `forward` of its own would lose it, so it is refused before anything changes.
        """
        norms = {
            name: norm for name, norm in module.named_modules(remove_duplicate=False) if isinstance(norm, _BatchNorm)
        }
        known = _BatchNorm.forward, torch.nn.SyncBatchNorm.forward, BatchNorm2d.forward, SyncBatchNorm.forward
        for name, norm in norms.items():
            if type(norm).forward not in known:
                raise TypeError(
                    f"{name or 'the module'} is a {type(norm).__name__} with its own forward, which converting would "
                    "drop; if accelerate gave it that, convert first"
                )
        converted = {norm: cls._replacing(norm, process_group) for norm in norms.values()}
        for name, norm in norms.items():
            if not name:
                return converted[norm]
            module.set_submodule(name, converted[norm])
        return module

    @classmethod
    def _replacing(cls, norm: Any, group: Group) -> "SyncBatchNorm":
        activation = norm.activation if isinstance(norm, Activated) else "identity"
        synced = cls(*(getattr(norm, name) for name in _SETTINGS), group, activation=activation)
        for name in _STATE:
            setattr(synced, name, getattr(norm, name))
        return synced.train(norm.training)
