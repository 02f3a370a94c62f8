"""The rule for batch norms and group norms, alone or with an activation inside them as timm's have."""

import contextvars
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate import probe
from torchweld._accelerate.swap import Forward, Fusion, Unfit, acts_as, can_bypass, own_class, suit_kernels
from torchweld._core.modules import has_plain_parameters
from torchweld._ops.norm.channel_norm.api import group_norm, run_batch_norm

_BATCH_NORMS = {torch.nn.BatchNorm1d: 3, torch.nn.BatchNorm2d: 4, torch.nn.BatchNorm3d: 5}
# Set by a converted block while it runs. Given a norm and its input, it returns a pending result or None.
DEFERRAL: contextvars.ContextVar[Any] = contextvars.ContextVar("deferral", default=None)


def is_channel_norm(module: Any) -> bool:
    return isinstance(module, (*_BATCH_NORMS, torch.nn.GroupNorm))


def is_bare(norm: Module) -> bool:
    return acts_as(norm, torch.nn.BatchNorm2d) or acts_as(norm, torch.nn.GroupNorm)


def normalize(norm: Any, input: Tensor, residual: Tensor | None = None, activation: str = "identity") -> Tensor:
    if not isinstance(norm, torch.nn.GroupNorm):
        return run_batch_norm(norm, input, residual, activation)
    return group_norm(input, norm.num_groups, norm.weight, norm.bias, norm.eps, activation=activation)


def sample_input(norm: Any) -> Tensor:
    channels = norm.num_channels if isinstance(norm, torch.nn.GroupNorm) else norm.num_features
    dims = next((dims for kind, dims in _BATCH_NORMS.items() if isinstance(norm, kind)), 4)
    return 2 * torch.randn(2, channels, 3, *[1] * (dims - 3)) + 1


@dataclasses.dataclass(frozen=True)
class ChannelNormFusion(Fusion):
    kind: str
    activation: str = "identity"
    absorbed: tuple[tuple[str, type], ...] = ()

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not suit_kernels(args) or not self._still_fits(module):
            return original(module, *args, **kwargs)
        defer = DEFERRAL.get()
        pending = None if defer is None else defer(module, args[0])
        return normalize(module, args[0], None, self.activation) if pending is None else pending

    def _still_fits(self, module: Any) -> bool:
        return has_plain_parameters(module) and can_bypass(module._modules, self.absorbed)

    def check(self, module: Module) -> None:
        for training in (True, False):
            probe.compare(module, self, sample_input(module), training=training)


def match(module: Any) -> Fusion | None:
    if not is_channel_norm(module):
        return None
    kind = "GroupNorm" if isinstance(module, torch.nn.GroupNorm) else "BatchNorm"
    if is_bare(module):
        return ChannelNormFusion(kind)
    inner = [probe.activation_of(child) for child in module.children() if not acts_as(child, torch.nn.Identity)]
    # With no children, a subclass is there to change dtypes or layouts, which a check on small fp32 input would miss.
    if not module._modules or len(inner) > 1 or None in inner:
        raise Unfit("its forward does more than a norm and an activation")
    absorbed = tuple((name, own_class(child)) for name, child in module.named_children())
    return ChannelNormFusion(f"{kind} + activation" if inner else kind, next(filter(None, inner), "identity"), absorbed)
