"""The functions of `multi_tensor`, and the steps that clipping shares with them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_float, check_placed
from torchweld._engine.bucket import Bucket, Controls, total
from torchweld._engine.rule import absolute_gradient, square_gradient, take_gradient
from torchweld._engine.sorter import Columns, Sorter
from torchweld._engine.tables import integers

# Apart, since only lists that are written are checked for overlap.
_READING, _WRITING = Sorter(), Sorter()


def _axpby(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return h.a * g + h.b * state[0], ()


def _check_layouts(lists: Columns) -> None:
    first = next(iter(lists.values()))
    for name, tensors in lists.items():
        for index, tensor in enumerate(tensors):
            if not (isinstance(tensor, Tensor) and tensor.is_complex()):
                check_float(f"{name}[{index}]", tensor)
            if tensor.layout != torch.strided:
                raise TypeError(f"{name}[{index}] must be dense, got {tensor.layout}")
            if tensors is not first:
                check_placed(f"{name}[{index}]", tensor, first[index].shape, first[index].device)
    for index, tensor in enumerate(lists.get("out", ())):
        if not tensor.is_contiguous() and any(
            size > 1 and not tensor.stride(axis) for axis, size in enumerate(tensor.shape)
        ):
            raise ValueError(f"out[{index}] must not overlap itself, as an expanded tensor does")


def checked_buckets(out: Sequence[Tensor] | None = None, **inputs: Sequence[Tensor]) -> list[Bucket]:
    """The first input is the column "grad", and the second "other". The buckets hold until the next call."""
    lists = {name: list(tensors) for name, tensors in (inputs if out is None else {**inputs, "out": out}).items()}
    first, *others = (lists[name] for name in inputs)
    for name, tensors in lists.items():
        if len(tensors) != len(first):
            raise ValueError(f"{name} must hold {len(first)} tensors, got {len(tensors)}")
    columns = dict(zip(("target", "grad", "other"), (lists.get("out", first), first, *others), strict=False))

    def pair() -> Columns:
        _check_layouts(lists)
        return columns

    if not all(issubclass(kind, Tensor) for tensors in lists.values() for kind in set(map(type, tensors))):
        _check_layouts(lists)  # It names the culprit, which the sorter could not.
    return (_READING if out is None else _WRITING).sort(columns, pair).buckets_at(columns)


def _scalar(value: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.reshape(()).to(device, dtype)
    return torch.full((), float(value), device=device, dtype=dtype)


def scale_buckets(
    buckets: Sequence[Bucket], out: Sequence[Tensor], factor: float | Tensor | None, skip: Tensor | None = None
) -> None:
    for bucket in buckets:
        gain = None if factor is None else _scalar(factor, bucket.device, bucket.dtype)
        bucket.controls = Controls(unscale=gain, skip=skip)
        bucket.update(take_gradient)
    torch.autograd.graph.increment_version(out)


def _measure(buckets: Sequence[Bucket], largest: bool) -> list[Tensor]:
    return [bucket.measure(absolute_gradient if largest else square_gradient, largest=largest) for bucket in buckets]


def total_norm(buckets: Sequence[Bucket], ord: float) -> Tensor:
    check_choice("ord", ord, (2, math.inf))
    if not buckets:
        return torch.zeros(())
    result = total(_measure(buckets, ord != 2), ord != 2)
    return result.sqrt() if ord == 2 else result


@torch._disable_dynamo
@torch.no_grad()
def scale(tensors: Sequence[Tensor], factor: float | Tensor, *, out: Sequence[Tensor] | None = None) -> list[Tensor]:
    """`out[i] = factor * tensors[i]`. Without `out`, the results are new tensors."""
    out = [torch.empty_like(tensor) for tensor in tensors] if out is None else list(out)
    scale_buckets(checked_buckets(out, tensors=tensors), out, factor)
    return out


@torch._disable_dynamo
@torch.no_grad()
def copy_(out: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """`out[i] = tensors[i]`, across dtypes."""
    scale_buckets(checked_buckets(out, tensors=tensors), out, None)


@torch._disable_dynamo
@torch.no_grad()
def axpby(
    a: float | Tensor,
    x: Sequence[Tensor],
    b: float | Tensor,
    y: Sequence[Tensor],
    *,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """`out[i] = a * x[i] + b * y[i]`. Without `out`, the results are new tensors in the promoted dtypes."""
    if out is None:
        out = [torch.empty_like(u, dtype=torch.result_type(u, v)) for u, v in zip(x, y, strict=False)]

    def numbers(device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.stack([_scalar(a, device, dtype), _scalar(b, device, dtype)])[None]

    for bucket in checked_buckets(out, x=x, y=y):
        bucket.controls = Controls(("a", "b"), numbers)
        bucket.update(_axpby, state=["other"])
    torch.autograd.graph.increment_version(out)
    return list(out)


@torch._disable_dynamo
@torch.no_grad()
def norm(tensors: Sequence[Tensor], ord: float = 2) -> Tensor:
    """The L2 norm of all the elements together, or with `ord=math.inf` their largest magnitude."""
    return total_norm(checked_buckets(tensors=tensors), ord)


@torch._disable_dynamo
@torch.no_grad()
def norms(tensors: Sequence[Tensor], ord: float = 2) -> Tensor:
    """The `norm` of each tensor, as one vector on the first tensor's device."""
    check_choice("ord", ord, (2, math.inf))
    buckets = checked_buckets(tensors=tensors)
    if not buckets:
        return torch.zeros(0)
    device = buckets[0].device
    values = torch.cat([part.flatten().to(device) for part in _measure(buckets, ord != 2)])
    slots = [slot for bucket in buckets for slot in bucket.slots]
    values = values[integers(sorted(range(len(slots)), key=slots.__getitem__), device)]
    return values.sqrt() if ord == 2 else values


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    """A boolean scalar: whether no element is infinite or NaN."""
    return norm(tensors, math.inf).isfinite()


@torch._disable_dynamo
@torch.no_grad()
def flatten(tensors: Sequence[Tensor], *, dtype: torch.dtype | None = None) -> Tensor:
    """A new vector of all the elements, each tensor's in row-major order, in `dtype` or the first tensor's."""
    if not tensors:
        raise ValueError("tensors must not be empty")
    flat = tensors[0].new_empty(sum(map(Tensor.numel, tensors)), dtype=dtype)
    copy_(unflatten(flat, tensors), tensors)
    return flat


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` in the shapes of `like`."""
    sizes = list(map(Tensor.numel, like))
    if flat.shape != (sum(sizes),):
        raise ValueError(f"flat must have shape {(sum(sizes),)}, got {tuple(flat.shape)}")
    return [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), like, strict=True)]
