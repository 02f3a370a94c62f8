"""Runs rules of torchweld's multi-tensor engine on lists of tensors, which is how Apex's callers give them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchweld._interop import NO_FLAGS, Bucket, Columns, Controls, Flags, Number, Rule, Sorter, integer_table, upload

Tensors = Sequence[Tensor]
TensorLists = Sequence[Tensors]

_SORTER = Sorter()


def named(tensor_lists: TensorLists, names: str, optional: str = "") -> dict[str, Tensors]:
    """The lists of an extension's call, under space-separated names. One more list may follow, if it has a name."""
    all_names = [*names.split(), *optional.split()]
    if not len(names.split()) <= len(tensor_lists) <= len(all_names):
        wanted = ", ".join(names.split()) + (f" and optionally {optional}" if optional else "")
        raise ValueError(f"tensor_lists must be the lists {wanted}, got {len(tensor_lists)} lists")
    return dict(zip(all_names, tensor_lists, strict=False))


def _paired(name: str, slot: int, tensor: Tensor, target: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise RuntimeError(f"tensor {slot} of the list {name!r} must be dense, got {tensor.layout}")
    if tensor.numel() != target.numel() or tensor.device != target.device:
        raise ValueError(
            f"tensor {slot} of the list {name!r} must have {target.numel()} elements on {target.device}, "
            f"got {tensor.numel()} on {tensor.device}"
        )
    return tensor if tensor.shape == target.shape else tensor.view(target.shape)


def _all_paired(columns: Columns) -> Columns:
    targets = columns["target"]
    return {
        name: [_paired(name, slot, tensor, targets[slot]) for slot, tensor in enumerate(column)]
        for name, column in columns.items()
    }


def _table(numbers: Sequence[Number], device: torch.device, dtype: torch.dtype) -> Tensor:
    remote = {slot: value for slot, value in enumerate(numbers) if isinstance(value, Tensor) and not value.is_cpu}
    row = [0.0 if slot in remote else float(value) for slot, value in enumerate(numbers)]
    table = upload(np.array([row], dtype=np.float64 if dtype == torch.float64 else np.float32), device)
    for slot, value in remote.items():
        table[0, slot].copy_(value.reshape(()))
    return table


class Lists:
    """Equally long lists, named as the engine's columns are. "grad" is "target" unless it is given.

    Args:
        numbers: The rules' `h`.
        skip: Nothing is read or written if this one-element tensor is not zero.
    """

    @torch._disable_dynamo
    def __init__(
        self,
        columns: Columns,
        numbers: Mapping[str, Number],
        flags: Flags = NO_FLAGS,
        skip: Tensor | None = None,
    ) -> None:
        self._columns = {"target": columns["target"], "grad": columns["target"], **columns}
        self.count = len(columns["target"])
        if any(len(column) != self.count for column in columns.values()):
            raise ValueError(f"the lists must be equally long, got lengths {[len(part) for part in columns.values()]}")
        with torch.no_grad():
            self._sorting = _SORTER.sort(self._columns, lambda: _all_paired(self._columns), flags)
        table = functools.cache(functools.partial(_table, list(numbers.values())))
        self._controls = Controls(tuple(numbers), table, skip=None if skip is None else skip.reshape(()))

    def _present(self, state: Sequence[str]) -> list[str]:
        return [name for name in state if name in self._columns]

    def _prepare(self, bucket: Bucket, state: Sequence[str], per_tensor: Tensor | None) -> dict[str, Any]:
        bucket.controls = self._controls
        if per_tensor is not None:
            if len(per_tensor) < self.count:
                raise ValueError(f"there must be a value for each of the {self.count} tensors, got {len(per_tensor)}")
            per_tensor = per_tensor.to(bucket.device, bucket.dtype).contiguous()
            if len(bucket.slots) < self.count:
                per_tensor = per_tensor[integer_table(bucket.slots, bucket.device)]
        return {"state": self._present(state), "sums": per_tensor}

    def _mark_written(self, names: Sequence[str]) -> None:
        for name in self._present(names):
            torch.autograd.graph.increment_version(self._columns[name])

    @torch._disable_dynamo
    @torch.no_grad()
    def update(self, rule: Rule, state: Sequence[str] = (), per_tensor: Tensor | None = None) -> None:
        """Names in `state` that have no list are left out. `per_tensor` is `[tensors, count]`, and the rule's `t`."""
        for bucket in self._sorting.buckets_at(self._columns):
            bucket.update(rule, **self._prepare(bucket, state, per_tensor))
        self._mark_written(["target", "copy"])

    @torch._disable_dynamo
    @torch.no_grad()
    def measure(self, rule: Rule, state: Sequence[str] = (), terms: int = 1, largest: bool = False) -> Tensor:
        """`[tensors, terms]`, in the lists' order."""
        buckets = self._sorting.buckets_at(self._columns)
        parts = [bucket.measure(rule, terms, largest, **self._prepare(bucket, state, None)) for bucket in buckets]
        self._mark_written(["copy"] if "copy" in state else [])
        if len(parts) < 2:
            return parts[0] if parts else torch.zeros(0, terms)
        device, slots = parts[0].device, [slot for bucket in buckets for slot in bucket.slots]
        order = integer_table(sorted(range(len(slots)), key=slots.__getitem__), device)
        return torch.cat([part.to(device) for part in parts])[order]
