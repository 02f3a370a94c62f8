"""Gives one module another forward, and says when that forward may stand in for the module's own."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._core.backend import reference_is_forced, use_kernels
from torchweld._core.modules import is_unobserved
from torchweld._core.precision import autocast_dtype

_FUSION = "_torchweld_fusion"
Forward = Callable[..., Any]


class Unfit(Exception):
    """A module is of a known kind but cannot be converted. The message says why."""


class Fusion:
    """Another forward for a module. It holds names and options, never tensors, so the module may change under it."""

    kind: str

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def check(self, module: Module) -> None:
        """Raises `Unfit` unless `run` gives what the module gives on a small input."""
        raise NotImplementedError


@functools.cache
def _subclass(base: Any) -> type:
    """It takes the name of its base, because libraries find layers by name and write that name into checkpoints."""

    @functools.wraps(base.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler or a tracer gets the model's own code.
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or _FUSION not in self.__dict__:
            return base.forward(self, *args, **kwargs)
        return self.__dict__[_FUSION].run(self, base.forward, args, kwargs)

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not _subclass(base):
            return base.__reduce_ex__(self, protocol)
        return _blank, (base,), self.__getstate__()

    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_torchweld_base": base}
    return type(base)(base.__name__, (base,), identity | members)


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))


def own_class(module: Module) -> Any:
    """The module's class before any swap."""
    return type(module).__dict__.get("_torchweld_base", type(module))


def fusion_of(module: Module) -> Fusion | None:
    return module.__dict__.get(_FUSION)


def swap(module: Module, fusion: Fusion) -> None:
    if not hasattr(type(module), "_torchweld_base"):
        module.__class__ = _subclass(own_class(module))
    module.__dict__[_FUSION] = fusion


def unswap(module: Module) -> None:
    if module.__dict__.pop(_FUSION, None) is not None:
        module.__class__ = own_class(module)


def can_bypass(children: dict[str, Any], absorbed: Iterable[tuple[str, type]]) -> bool:
    """Whether each child that a fusion no longer calls is still of its class, and unobserved."""
    return all(own_class(children[name]) is kind and is_unobserved(children[name]) for name, kind in absorbed)


def acts_as(module: Any, kind: type[Module]) -> bool:
    return own_class(module).forward is kind.forward


def linear_parts(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The `[out, in]` weight and the bias of a plain linear layer; None for anything else, such as a LoRA layer."""
    if not is_unobserved(module):
        return None
    if acts_as(module, torch.nn.Linear):
        return module.weight, module.bias
    return (module.weight.t(), module.bias) if _is_conv1d(module) else None


def _is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and type(module).__module__ == "transformers.pytorch_utils"


def linear_sizes(module: Any) -> tuple[int, int] | None:
    """The input and output widths of a layer that is linear, or wraps one."""
    if _is_conv1d(module):
        return module.nx, module.nf
    if isinstance(getattr(module, "in_features", None), int) and isinstance(getattr(module, "out_features", None), int):
        return module.in_features, module.out_features
    return None


def can_multiply(input: Tensor, weight: Tensor) -> bool:
    if input.dim() == 0 or weight.dim() != 2 or input.shape[-1] != weight.shape[1] or input.device != weight.device:
        return False
    return weight.dtype == input.dtype or autocast_dtype(input) is not None


def suit_kernels(inputs: Iterable[Any]) -> bool:
    """Where there are no kernels to run, the model's own code is the fastest."""
    if torch._C._are_functorch_transforms_active():
        return False
    return all(
        type(input) is Tensor and not input.is_nested and (use_kernels(input) or reference_is_forced())
        for input in inputs
    )
