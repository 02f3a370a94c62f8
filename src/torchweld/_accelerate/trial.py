"""What `accelerate` would make of a layer's call, found without running or changing the layer."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map

from torchweld._accelerate import hooks, kv_cache
from torchweld._accelerate.options import Options
from torchweld._accelerate.program import Program, Unreadable
from torchweld._accelerate.reader import Call, Reader
from torchweld._core.backend import KERNEL_DTYPES


class _Outline:
    """A tensor without its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        self.is_plain &= not tensor.is_nested
        self.layout = (tensor.shape, tensor.stride()) if self.is_plain else ((), ())
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad

    def filled(self) -> Tensor:
        tensor = torch.empty_strided(*self.layout, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_().clone() if self.requires_grad else tensor


def _outlined(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Outline(value)
    return None if kv_cache.is_cache(value) else value


class NotedCall(NamedTuple):
    """All that reading needs of a call. It keeps none of the call's tensors alive."""

    arguments: Any
    needs_grad: bool
    autocast: dict[str, torch.dtype]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "NotedCall":
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        return NotedCall(
            tree_map(_outlined, (args, kwargs), is_leaf=kv_cache.is_cache), torch.is_grad_enabled(), autocast
        )


class _Trial(Reader):
    def __init__(self, module: Module, options: Options) -> None:
        super().__init__(module, options)
        self.program: Program | None = None

        def keep_program(graph: Any, inputs: Any) -> Any:
            self.program = Program(graph, inputs, options)
            raise Unreadable("it is only being tried")

        self._backend = keep_program


def program_for(module: Module, call: NotedCall, options: Options) -> Program | None:
    """None if the layer would run as it is written on a GPU, or if there is no memory left to find out."""
    outlines = [value for value in tree_leaves(call.arguments) if isinstance(value, _Outline)]
    dtypes = [outline.dtype for outline in outlines] + [param.dtype for param in module.parameters()]
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    if not floats or floats[0] not in KERNEL_DTYPES or not all(outline.is_plain for outline in outlines):
        return None
    if hooks.all_calls_are_observed() or hooks.hooked_part(module):
        return None
    trial = _Trial(module, options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(Unreadable, RuntimeError))
        stack.enter_context(torch.set_grad_enabled(call.needs_grad))
        for kind, dtype in call.autocast.items():
            stack.enter_context(torch.autocast(kind, dtype))
        args, kwargs = tree_map(lambda value: value.filled() if isinstance(value, _Outline) else value, call.arguments)
        trial.read(Call(module, args, kwargs, None))
    return trial.program
