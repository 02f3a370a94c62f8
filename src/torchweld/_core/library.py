"""Registers kernels as `torch.ops.torchweld` operators, so that torch.compile and dispatch modes see them."""

import contextlib
import functools
import importlib
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchweld._core import builds
from torchweld._core.versions import uncompiled

_LIBRARY = torch.library.Library("torchweld", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    int: "SymInt",
    Sequence[int]: "SymInt[]",
    float: "float",
    Sequence[float]: "float[]",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    None: "()",
}

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, int, float, bool, str, torch.dtype, type(None)}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Wrap = Callable[[str, Callable[..., None]], Callable[..., None]]

_LAUNCHER_CACHES: list[Any] = []
_LAUNCHER_WRAPS: list[_Wrap] = [lambda _name, launcher: launcher]


def _schema(allocate: Callable[..., Any], mutates: Sequence[str]) -> str:
    signature = inspect.signature(allocate)
    kinds = {name: _SCHEMA_TYPES[parameter.annotation] for name, parameter in signature.parameters.items()}
    kinds |= {name: kinds[name].replace("Tensor", f"Tensor({name}!)") for name in mutates}
    arguments = [f"{kind} {name}" for name, kind in kinds.items()]
    returns = signature.return_annotation
    if typing.get_origin(returns) is tuple:
        return f"({', '.join(arguments)}) -> ({', '.join(_SCHEMA_TYPES[part] for part in typing.get_args(returns))})"
    return f"({', '.join(arguments)}) -> {_SCHEMA_TYPES[returns]}"


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether a tracer, a mode, a tensor subclass or a lazily negated view has a say in this call."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            if argument.is_neg():
                return True
        elif kind not in _PLAIN_TYPES and (kind not in (tuple, list) or _needs_dispatcher(argument)):
            return True
    return False


def _by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, taking its keyword-only arguments by position too, as the dispatcher passes them."""
    code = function.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


_ENTRY = """
def bind(registered, run):
    def {name}({parameters}):
        arguments = ({arguments},)
        return registered(*arguments) if _needs_dispatcher(arguments) else run(*arguments)
    return {name}
"""


def _entry(allocate: Callable[..., Any], registered: Callable[..., Any], run: Callable[..., Any]) -> Any:
    """What callers get. Like a dataclass's `__init__`, it is generated with the real signature, so that Python itself
    binds keywords and defaults. Doing that with `**keywords` would add a microsecond to each call.
    """
    signature = inspect.getfullargspec(allocate)
    parameters = [*signature.args, *(["*"] if signature.kwonlyargs else []), *signature.kwonlyargs]
    # Written into the code, since torch.compile 2.11 fails on a float default that it meets in two backwards.
    floats = {name: value for name, value in (signature.kwonlydefaults or {}).items() if type(value) is float}
    arguments = ", ".join(
        f"{floats[name]} if {name} is None else {name}" if name in floats else name
        for name in signature.args + signature.kwonlyargs
    )
    scope: dict[str, Any] = {}
    exec(_ENTRY.format(name=allocate.__name__, parameters=", ".join(parameters), arguments=arguments), globals(), scope)
    entry = scope["bind"](registered, run)
    entry.__defaults__, entry.__doc__ = signature.defaults, allocate.__doc__
    entry.__kwdefaults__ = (signature.kwonlydefaults or {}) | dict.fromkeys(floats)
    return entry


def operator(mutates: Sequence[str] = ()) -> Callable[[_Function], _Function]:
    """Turns a function that allocates an op's outputs into the op.

    The function alone is the op's fake. The real op calls it, then has the launcher of the same name in the `kernels`
    module beside it fill the outputs: `launcher(outputs, *arguments)`. Triton is thus first imported by a launch.
    Plain eager calls go round the dispatcher, which would take a quarter of their host time.

    Make the options of an op with many arguments keyword-only. The launcher gets every argument by position.
    """

    def register(allocate: _Function) -> _Function:
        name, allocate_outputs = allocate.__name__, _by_position(allocate)
        mutated = [
            index for index, argument in enumerate(inspect.signature(allocate).parameters) if argument in mutates
        ]

        @functools.cache
        def launcher() -> Callable[..., None]:
            kernels = importlib.import_module("..kernels", allocate.__module__)
            return _LAUNCHER_WRAPS[-1](name, getattr(kernels, name))

        _LAUNCHER_CACHES.append(launcher)

        def run(*arguments: Any) -> Any:
            outputs = allocate_outputs(*arguments)
            launcher()(outputs, *arguments)
            for index in mutated:
                if arguments[index] is not None:
                    torch.autograd.graph.increment_version(arguments[index])
            return outputs

        def fake(*arguments: Any) -> Any:
            outputs = allocate_outputs(*arguments)
            if builds.STATE.is_rehearsing:
                with builds.may_fail():
                    launcher()(outputs, *arguments)
            return outputs

        _LIBRARY.define(name + _schema(allocate, mutates), tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchweld::{name}", fake, lib=_LIBRARY)
        return typing.cast(_Function, _entry(allocate, getattr(torch.ops.torchweld, name).default, run))

    return register


@contextlib.contextmanager
def wrapping_launchers(wrap: _Wrap) -> Iterator[None]:
    """Meanwhile each op launches through `wrap(name, launcher)`. Ops look that up once, so a call checks nothing."""
    _LAUNCHER_WRAPS.append(wrap)
    try:
        _forget_launchers()
        yield
    finally:
        _LAUNCHER_WRAPS.remove(wrap)
        _forget_launchers()


def _forget_launchers() -> None:
    for cache in _LAUNCHER_CACHES:
        cache.cache_clear()


class Function(torch.autograd.Function):
    """Torch's, less the Python in `apply` that only `torch.func` needs."""

    @classmethod
    @uncompiled(callees_too=True)  # After a graph break at the call, torch.compile 2.11 would fail on its `super`.
    def apply(cls, *arguments: Any) -> Any:  # type: ignore[override]
        if torch._C._are_functorch_transforms_active():
            return super().apply(*arguments)
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]


def allocate_like(like: Tensor, dtype: torch.dtype | None, shape: Sequence[int] | None = None) -> Tensor | None:
    """An optional contiguous output on the device of `like`: None when it has no dtype."""
    if dtype is None:
        return None
    if shape is None:
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return like.new_empty(size=shape, dtype=dtype)  # By position, torch first tries it as an int, which takes 1 µs.


def distinct(*tensors: Any) -> Any:
    """The tensors, with each repeat as a view, since torch.compile refuses a Function that gets one tensor twice."""
    if not torch.compiler.is_compiling():
        return tensors
    return [
        tensor.view_as(tensor) if tensor is not None and any(tensor is other for other in tensors[:index]) else tensor
        for index, tensor in enumerate(tensors)
    ]


def unaliased(out: Tensor) -> Tensor:
    """For a Function's output that a cast or an in-place op may have handed on, and that so has two names.

    torch.compile 2.11 gives such an output a gradient of zeros.
    """
    return out.clone() if torch.compiler.is_compiling() else out


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def refuse_double_backward(name: str) -> None:
    """Starts every backward. `once_differentiable` would let a gradient penalty through with no error."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"torchweld's {name} kernels have no double backward (create_graph=True). "
            "Use torch's op for this part of the model, or set TORCHWELD_BACKEND=torch."
        )
