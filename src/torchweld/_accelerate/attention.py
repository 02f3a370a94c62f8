"""The rule for a library's attention module, whose own forward goes on running.

Its rotary function, and with dropout its SDPA, are replaced for this instance alone.
In self-attention, its three projections run as one.
"""

import contextvars
import dataclasses
import functools
import inspect
import statistics
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate import probe, sdpa
from torchweld._accelerate.residual import offer_port
from torchweld._accelerate.swap import (
    Forward,
    Fusion,
    Unfit,
    acts_as,
    can_multiply,
    linear_parts,
    linear_sizes,
    own_class,
    suit_kernels,
)
from torchweld._core.modules import has_plain_parameters
from torchweld._core.precision import autocast_dtype
from torchweld._ops.attention.rotary.api import rotary
from torchweld._ops.dense.linear.steps import project, project_together


class _Siblings:
    """A running attention module's query, key and value layers. The first to be called computes all three."""

    def __init__(self, layers: list[Module]) -> None:
        self.layers = layers
        self.input: Any = None
        self._state: Any = None
        self.port: Tensor | None = None
        self._results: dict[Module, Tensor] = {}

    def compute(self, layer: Module, input: Tensor) -> None:
        if self.input is None and layer in self.layers:
            parts: list[Any] = list(map(linear_parts, self.layers))
            kinds = {part and (part[0].shape[1], part[0].dtype, part[0].device) for part in parts}
            if len(kinds) == 1 and None not in kinds:
                results, self.port = project_together(input, parts)
                self.input, self._state = input, (input._version, autocast_dtype(input))
                self._results = dict(zip(self.layers, results, strict=True))

    def take(self, layer: Module, input: Tensor) -> Tensor | None:
        unchanged = self._results and input is self.input and (input._version, autocast_dtype(input)) == self._state
        return self._results.pop(layer, None) if unchanged else None


_SIBLINGS: contextvars.ContextVar[_Siblings | None] = contextvars.ContextVar("siblings", default=None)


@dataclasses.dataclass(frozen=True)
class ProjectionFusion(Fusion):
    kind = "attention projection"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or not torch.is_grad_enabled():
            return original(module, *args, **kwargs)
        result = sdpa.run_directly(self._project, module, args[0])
        return original(module, *args, **kwargs) if result is None else result

    @staticmethod
    def _project(module: Any, input: Tensor) -> Tensor | None:
        siblings = _SIBLINGS.get()
        if siblings is not None and (result := siblings.take(module, input)) is not None:
            return result
        fits = suit_kernels([input]) and has_plain_parameters(module) and can_multiply(input, module.weight)
        if not fits or input.is_inference():
            return None
        if siblings is not None:
            siblings.compute(module, input)
            if (result := siblings.take(module, input)) is not None:
                return result
        return project(input, module.weight, module.bias)

    def check(self, module: Any) -> None:
        probe.compare(module, self, torch.randn(2, 3, module.in_features))


def _fused_rotary(theirs: Forward, interleaved: bool, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `theirs(query, key, cos, sin)` on `[batch, heads, length, size]` and `[batch, length, size]`."""
    if kwargs or len(args) != 4 or not suit_kernels(args) or [tensor.dim() for tensor in args] != [4, 4, 3, 3]:
        return theirs(*args, **kwargs)
    query, key, cos, sin = args
    if any(cos.shape[1] != tensor.shape[2] or cos.shape[2] != tensor.shape[3] for tensor in (query, key)):
        return theirs(*args)
    cos, sin = cos[:, None], sin[:, None]
    return rotary(query, cos, sin, interleaved=interleaved), rotary(key, cos, sin, interleaved=interleaved)


def _with_global(function: Any, name: str, value: Any) -> Any:
    """The same code, inside the same decorators, with one global name bound to another value."""
    inner, scope, cells = getattr(function, "__wrapped__", None), function.__globals__, function.__closure__ or ()
    if inner is None:
        scope = {**scope, name: value}
    else:
        if not any(cell.cell_contents is inner for cell in cells):
            raise Unfit("its forward has a decorator that cannot be seen through")
        rebound = types.CellType(_with_global(inner, name, value))
        cells = tuple(rebound if cell.cell_contents is inner else cell for cell in cells)
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


@functools.cache
def _with_our_rotary(forward: Forward, name: str, theirs: Forward, interleaved: bool) -> Forward:
    return _with_global(forward, name, functools.partial(_fused_rotary, theirs, interleaved))


def _holds_features(value: Any, width: int) -> bool:
    return (
        isinstance(value, Tensor) and value.dim() in (2, 3) and value.shape[-1] == width and value.is_floating_point()
    )


def _base_layer(child: Any) -> Any:
    """The layer inside a wrapper such as LoRA's, or the child itself."""
    return None if child is None else child._modules.get("base_layer", child)


@dataclasses.dataclass(frozen=True)
class AttentionFusion(Fusion):
    siblings: tuple[str, ...]
    width: int
    dropouts: tuple[str, ...]
    rotary_name: str | None = None
    interleaved: bool = False

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "attention" if self.rotary_name is None else "attention with rotary embedding"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.rotary_name is not None:
            theirs = inspect.unwrap(original).__globals__[self.rotary_name]
            original = _with_our_rotary(original, self.rotary_name, theirs, self.interleaved)
        if module.training and sdpa.drops(module, self.dropouts) and not torch._C._are_functorch_transforms_active():
            original = functools.partial(sdpa.run_redirected, original)
        # With a second such tensor it may be cross-attention, where the layers have different inputs.
        tensors = {id(value) for value in (*args, *kwargs.values()) if _holds_features(value, self.width)}
        layers = [_base_layer(module._modules.get(name)) for name in self.siblings] if len(tensors) == 1 else []
        token = _SIBLINGS.set(siblings := _Siblings(layers if None not in layers else []))
        try:
            result = original(module, *args, **kwargs)
        finally:
            _SIBLINGS.reset(token)
        context = result[0] if type(result) is tuple and result else result
        if type(context) is Tensor:
            offer_port(context, siblings.input, siblings.port)
        return result

    def check(self, module: Module) -> None:
        if self.rotary_name is not None:
            forward = own_class(module).forward
            theirs = inspect.unwrap(forward).__globals__[self.rotary_name]
            _with_our_rotary(forward, self.rotary_name, theirs, self.interleaved)
            inputs = torch.randn(2, 4, 3, 16), torch.randn(2, 2, 3, 16), torch.randn(2, 3, 16), torch.randn(2, 3, 16)
            probe.compare_functions(functools.partial(_fused_rotary, theirs, self.interleaved), theirs, inputs)


def _rotary_name(module: Module) -> str | None:
    """A global function that the forward calls, whose third and fourth parameters are the tables."""
    forward = inspect.unwrap(own_class(module).forward)
    for name in forward.__code__.co_names if inspect.isfunction(forward) else ():
        function: Any = forward.__globals__.get(name)
        if isinstance(function, Module):  # What transformers makes of it when the `kernels` package is installed.
            function = function.forward
        is_python = inspect.isfunction(function) or inspect.ismethod(function)
        if is_python and list(inspect.signature(function).parameters)[2:4] == ["cos", "sin"]:
            return name
    return None


def projections(module: Module) -> list[Module]:
    """The plain linear layers of an attention module."""
    layers = (_base_layer(child) for child in module.children() if linear_sizes(child))
    return [layer for layer in layers if acts_as(layer, torch.nn.Linear)]


def match(module: Module) -> Fusion | None:
    widths = {name: sizes[0] for name, child in module.named_children() if (sizes := linear_sizes(child))}
    if not widths:
        return None
    width = statistics.mode(widths.values())
    alike = tuple(name for name in widths if widths[name] == width)
    siblings = alike[:3] if len(alike) >= 3 else ()  # A wrong guess wastes a product, and changes no result.
    dropouts = sdpa.dropout_names(module)
    if name := _rotary_name(module):
        for interleaved in (False, True):
            try:
                (candidate := AttentionFusion(siblings, width, dropouts, name, interleaved)).check(module)
            except Unfit:
                continue
            return candidate
        raise Unfit(f"its {name} is not a rotary embedding that we know")
    has_heads = any("head" in attribute for attribute in vars(module))
    calls_sdpa = "attention" in own_class(module).__name__.lower() and sdpa.drops(module, dropouts)
    return AttentionFusion(siblings, width, dropouts) if has_heads and (siblings or calls_sdpa) else None
