"""Gives tracers, TorchScript and exporters plain torch ops, so that what they record runs without torchweld.

An op's `portable.py` holds those forms. They are written in the part of Python that TorchScript compiles, use torch's
own op where there is one, and never turn a size into a Python number, which a trace would keep as a constant.
"""

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import TraceError

from torchweld._core.precision import autocast_dtype
from torchweld._core.versions import constant_under_compile, is_fx_tracing, is_jit_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])


def scripted_as(form: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """TorchScript compiles `form` in the function's place."""

    def mark(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: form  # type: ignore[attr-defined]
        return function

    return mark


def _always() -> bool:
    return True


@scripted_as(_always)
@constant_under_compile
def is_recording() -> bool:
    """Whether `torch.jit.trace`, `torch.export`, `torch.fx` or an ONNX exporter is watching. torch.compile is not."""
    return is_jit_tracing() or torch.compiler.is_exporting() or is_fx_tracing()


def _never() -> bool:
    return False


@scripted_as(_never)
@constant_under_compile
def is_tracing_for_onnx() -> bool:
    """Whether either ONNX exporter is watching. They know fewer ops than torch has."""
    return is_recording() and torch.onnx.is_in_onnx_export()


def _record(form: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """torch.fx knows no shapes or dtypes, nor whether an optional input is given. A form that asks is one node."""
    found: list[Any] = []
    if not torch.compiler.is_compiling():
        map_aggregate((arguments, keywords), found.append)
    proxies = [value for value in found if isinstance(value, Proxy)]
    if not proxies:
        return form(*arguments, **keywords)
    nodes, tracer = [proxy.node for proxy in proxies], proxies[0].tracer
    if not any(node.op == "placeholder" and node.args for node in nodes):
        count = len(tracer.graph.nodes)
        try:
            return form(*arguments, **keywords)
        except TraceError:
            for node in reversed(list(tracer.graph.nodes)[count:]):
                tracer.graph.erase_node(node)
    return tracer.create_proxy("call_function", form, arguments, keywords)


def recorded_as(form: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Has every recorder take `form`, which has the same arguments, in the function's place."""

    def decorate(function: _Function) -> _Function:
        def choose(*arguments: Any, **keywords: Any) -> Any:
            return _record(form, arguments, keywords) if is_recording() else function(*arguments, **keywords)

        # torch.compile counts its recompilations for each code object, and profilers show that object's name.
        choose.__code__ = choose.__code__.replace(co_name=function.__name__)
        return scripted_as(form)(functools.wraps(function)(choose))  # type: ignore[return-value]

    return decorate


def recordable(form: _Function) -> _Function:
    """A portable form for a module's `forward` to call."""
    return recorded_as(form)(form)


def as_method(form: _Function, name: str) -> _Function:
    """A form whose first argument is a module. TorchScript needs a method to bear its attribute's name."""
    return types.FunctionType(form.__code__, form.__globals__, name)  # type: ignore[return-value]


def keyword_only(*names: str) -> Callable[[_Function], _Function]:
    """Stands for the `*` of a `forward`: TorchScript refuses one, and the older ONNX exporter ignores it."""

    def mark(forward: _Function) -> _Function:
        signature = inspect.signature(forward)
        parameters = [
            entry.replace(kind=entry.KEYWORD_ONLY) if name in names else entry
            for name, entry in signature.parameters.items()
        ]
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return forward

    return mark


def refuse_scripting(module: torch.nn.Module) -> NoReturn:
    """The `__prepare_scriptable__` of a module that holds what TorchScript has no type for."""
    raise NotImplementedError(
        f"torch.jit.script cannot compile this {type(module).__name__}. Use torch.jit.trace or torch.export"
    )


def _warn_in_script(what: str) -> None:
    warnings.warn("A scripted model leaves out " + what)  # noqa: B028


@scripted_as(_warn_in_script)
@constant_under_compile
def warn_of_leaving_out(what: str) -> None:
    """For what an op does only in backward, which no recorder keeps."""
    warnings.warn(f"A traced or exported model leaves out {what}", RuntimeWarning, stacklevel=2)


def _listed(sizes: list[int]) -> list[int]:
    return sizes


@scripted_as(_listed)
def as_sizes(sizes: Any) -> Any:
    return sizes if isinstance(sizes, (tuple, list, Proxy)) else [sizes]


def _always_known(tensor: Tensor) -> bool:
    return True


@scripted_as(_always_known)
def is_known(tensor: Tensor) -> bool:
    """Whether its shape and dtype can be asked. Under torch.fx they cannot."""
    return not isinstance(tensor, Proxy)


def _autocasts_in_script(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled() if tensor.is_cuda else torch.is_autocast_cpu_enabled()


@scripted_as(_autocasts_in_script)
def autocasts(tensor: Tensor) -> bool:
    return is_known(tensor) and autocast_dtype(tensor) is not None


def dtypes_differ(tensor: Tensor | None, input: Tensor) -> bool:
    """False under torch.fx, whose graph then takes only the mixes that torch's op takes."""
    return tensor is not None and is_known(tensor) and is_known(input) and tensor.dtype != input.dtype


def like(tensor: Tensor, input: Tensor) -> Tensor:
    return tensor.to(input.dtype) if dtypes_differ(tensor, input) else tensor


def optional_like(tensor: Tensor | None, input: Tensor) -> Tensor | None:
    return None if tensor is None else like(tensor, input)


def with_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return tensor
    return tensor if is_known(tensor) and tensor.dtype == dtype else tensor.to(dtype)


def as_loss(loss: Tensor, logits: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """In `out_dtype`, or else in torch's: the logits', or fp32 under autocast."""
    return with_dtype(loss, out_dtype) if out_dtype is not None or autocasts(logits) else like(loss, logits)


def move_axis(tensor: Tensor, source: int, destination: int) -> Tensor:
    """`movedim`, whose negative axes the older ONNX exporter gets wrong."""
    return tensor.movedim(source % tensor.dim(), destination % tensor.dim())


def halves(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Of the last axis. The newer ONNX exporter of torch 2.11 fails on `chunk` of a size that may change."""
    half = tensor.size(-1) // 2
    return tensor[..., :half], tensor[..., half:]


def dropped(input: Tensor, p: float, training: bool = True) -> Tensor:
    return F.dropout(input, p) if training and p > 0 else input


def activate(input: Tensor, activation: str) -> Tensor:
    """`ACTIVATIONS[activation](input)`, since TorchScript has no table of functions."""
    if activation == "gelu":
        return F.gelu(input)
    if activation == "gelu_tanh":
        return F.gelu(input, approximate="tanh")
    if activation == "relu":
        return F.relu(input)
    if activation == "silu":
        return F.silu(input)
    if activation == "sigmoid":
        return torch.sigmoid(input)
    if activation == "tanh":
        return torch.tanh(input)
    if activation == "squared_relu":
        return F.relu(input).pow(2)
    if activation == "quick_gelu":
        return input * torch.sigmoid(1.702 * input)
    if activation == "relu6":
        return F.relu6(input)
    if activation == "hardswish":
        return F.hardswish(input)
    if activation == "leaky_relu":
        return F.leaky_relu(input)
    if activation.startswith("leaky_relu:"):
        return F.leaky_relu(input, float(activation.split(":")[1]))
    if activation != "identity":
        raise ValueError("activation must be one that bias_activation takes, got " + activation)
    return input


def sequence_of_tokens(cu_seqlens: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its place in that. Tokens after the last sequence form one more."""
    token = torch.arange(packed.size(0), device=packed.device)
    sequence = (token.unsqueeze(1) >= cu_seqlens[1:]).long().sum(1)
    return sequence, token - cu_seqlens[sequence]
