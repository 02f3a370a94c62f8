"""Which torch functions a deferred value follows, and how. Dynamo can trace all of this file.

Each rule returns the deferred result, or None where the function needs real values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.loss import logits as formula
from torchweld._accelerate.loss.deferred import Deferred, alias, autocast_state
from torchweld._accelerate.loss.logits import Logits, changed, scaled
from torchweld._core.precision import autocast_dtype

_Function = Callable[..., Any]
_CASTS = ("to", "float", "half", "bfloat16", "type_as", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten")
_PRODUCTS = ("mul", "__mul__", "__rmul__")
_QUOTIENTS = ("div", "true_divide", "__truediv__")
_SUMS = ("add", "__add__", "__radd__")
_ACTIVATIONS = ("gelu", "relu", "silu", "tanh", "sigmoid", "erf")
_ARITHMETIC = (*_PRODUCTS, *_QUOTIENTS, *_SUMS, "sub", "__sub__", "__rsub__", "pow", "__pow__")


def follow(name: str, function: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | Tensor | None:
    """`function(*args, **kwargs)` without computing its deferred arguments. Only a cross entropy gives a tensor."""
    if not args or not isinstance(args[0], Deferred) or not torch.is_grad_enabled():
        return None
    first = args[0]
    if first.feeds is not None:
        return _layer_input(name, function, args, kwargs)
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, Deferred) and operand.value is not None:
            return None
    if first.logits is None:
        return _row_by_row(name, function, args, kwargs)
    if name == "cross_entropy":
        return None if first.outcome.is_over else _cross_entropy(*args, **kwargs)
    result = _of_logits(name, function, first, first.logits, args[1:], kwargs)
    if result is None:
        return None
    shape, dtype, logits = result
    return Deferred(first.outcome, function, args, kwargs, shape, dtype, first.device, logits)


def _is_plain(value: Any, device: torch.device) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.device == device and value.layout == torch.strided


def _layer_input(name: str, function: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | None:
    input = args[0]
    if name == "to" and input.value is not None:  # A dispatch hook moves the input to the layer's device.
        moved = function(input.value, *args[1:], **kwargs)
        result = Deferred(input.outcome, function, args, kwargs, moved.shape, moved.dtype, moved.device)
        result.value, result.feeds, result.copies_weights = moved, input.feeds, input.copies_weights
        return result
    if name != "linear" or len(args) != 3:
        return None
    _, weight, bias = args
    dtype = autocast_dtype(weight) or weight.dtype
    if not _is_plain(weight, input.device) or weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        return None
    if input.dtype != dtype and autocast_dtype(weight) is None:
        return None
    # The product comes later, so it takes copies of what may change before then.
    hidden = input if input.value is None else alias(input.outcome, input.value.to(dtype, copy=True))
    if input.copies_weights:
        weight, bias = weight.to(dtype, copy=True), None if bias is None else bias.to(dtype, copy=True)
    logits = None
    if input.feeds == "logits":
        biases = () if bias is None else ((bias, 1.0),)
        logits = Logits(((hidden, weight, 1.0),), biases, dtype, autocast_state(input.device), None, None)
    shape = (*input.shape[:-1], weight.shape[0])
    result = Deferred(input.outcome, function, (hidden, weight, bias), {}, shape, dtype, input.device, logits)
    result.copies_weights = input.copies_weights
    return result


def _row_by_row(name: str, function: _Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred | None:
    """The steps of a masked LM's head, in which no row reads another."""
    first, operands = args[0], (*args, *kwargs.values())
    is_norm = name in ("layer_norm", "rms_norm") and len(args) > 1 and tuple(args[1]) == first.shape[-1:]
    if not (is_norm or name in _ACTIVATIONS or name in _ARITHMETIC) or kwargs.get("inplace") or "out" in kwargs:
        return None
    for operand in operands:
        if isinstance(operand, Deferred) and (operand.logits is not None or operand.shape != first.shape):
            return None
        if isinstance(operand, Tensor) and (operand.dim() > 1 or not _is_plain(operand, first.device)):
            return None
    width, device = first.shape[-1], first.device
    empty = [torch.empty(0, width, dtype=x.dtype, device=device) if isinstance(x, Deferred) else x for x in operands]
    sample = function(*empty[: len(args)], **dict(zip(kwargs, empty[len(args) :], strict=True)))
    return Deferred(first.outcome, function, args, kwargs, (*first.shape[:-1], sample.shape[-1]), sample.dtype, device)


def _of_logits(
    name: str, function: _Function, first: Deferred, logits: Logits, rest: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[int], torch.dtype, Logits] | None:
    """The result's shape, dtype and formula."""
    shape, dtype = first.shape, first.dtype
    if name in _SUMS and len(rest) == 1 and not kwargs:
        total = _sum(first, logits, rest[0])
        return None if total is None else (shape, torch.promote_types(dtype, rest[0].dtype), total)
    if any(isinstance(operand, Deferred) for operand in (*rest, *kwargs.values())):
        return None
    if name in _CASTS:
        sample = function(torch.empty(0, dtype=dtype, device=first.device), *rest, **kwargs)
        is_kept = sample.dtype in (torch.float32, torch.float16, torch.bfloat16, logits.dtype)
        return (shape, sample.dtype, logits) if is_kept and sample.device == first.device else None
    if name in _RESHAPES:
        sample = function(torch.empty(shape, dtype=dtype, device="meta"), *rest, **kwargs)
        return (sample.shape, dtype, logits) if sample.shape[-1:] == shape[-1:] and sample.dtype == dtype else None
    if kwargs:
        return None
    if name == "tanh" and logits.cap is None:
        return shape, dtype, changed(logits, cap=1.0)
    if name == "__getitem__" and _keeps_classes(rest[0], len(shape)):
        places = torch.arange(math.prod(shape[:-1]), device=first.device) if logits.places is None else logits.places
        places = places.reshape(*shape[:-1], 1)[rest[0]]
        return (*places.shape[:-1], shape[-1]), dtype, changed(logits, places=places.flatten())
    if name in (*_PRODUCTS, *_QUOTIENTS) and isinstance(rest[0], (int, float)) and 0 < rest[0] < math.inf:
        return shape, dtype, scaled(logits, rest[0] if name in _PRODUCTS else 1 / rest[0])
    return None


def _sum(first: Deferred, logits: Logits, other: Any) -> Logits | None:
    if logits.cap is not None:
        return None
    if isinstance(other, Deferred):
        added = other.logits
        if added is None or added.cap is not None or added.places is not None or logits.places is not None:
            return None
        if other.shape != first.shape or other.device != first.device:
            return None
        return changed(logits, products=logits.products + added.products, biases=logits.biases + added.biases)
    if not _is_plain(other, first.device) or not other.is_floating_point() or not 0 < other.dim() <= len(first.shape):
        return None
    if other.numel() != first.shape[-1] or other.shape[-1] != first.shape[-1]:
        return None
    return changed(logits, biases=(*logits.biases, (other.flatten(), 1.0)))


def _keeps_classes(index: Any, dims: int) -> bool:
    """Whether indexing only picks rows."""
    parts, used, spans = index if isinstance(index, tuple) else (index,), 0, False
    for part in parts:
        if part is ...:
            spans = True
        elif isinstance(part, Tensor):
            used += part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
        elif isinstance(part, slice) or type(part) is int:
            used += 1
        else:
            return False
    if used < dims and (not spans or parts[-1] is ...):
        return True
    last = parts[-1]
    return isinstance(last, slice) and last.start is None and last.stop is None and last.step is None


def _cross_entropy(
    input: Deferred,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if input.logits is None or size_average is not None or reduce is not None or len(input.shape) != 2:
        return None
    if not _is_plain(target, input.device) or target.dtype != torch.int64 or target.shape != input.shape[:1]:
        return None
    if weight is not None and not _is_plain(weight, input.device):
        return None
    input.check_unchanged()
    widened = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
    options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    return formula.cross_entropy(
        input.outcome, input.logits, target, torch.float32 if widened else input.dtype,
        {**options, "label_smoothing": label_smoothing},
    )  # fmt: skip


def needs_logits(name: str) -> str:
    """The reason to give when a function is not followed."""
    if name == "cross_entropy":
        return "its cross entropy does not take one class index for each row of a matrix of logits"
    return f"its loss is not a cross entropy alone: the model or a hook calls `{name}` on the logits"
