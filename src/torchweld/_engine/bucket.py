"""Sorts tensors into buckets that one launch can serve, and runs rules on a bucket."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES, use_kernels
from torchweld._core.sharding import Sharding, check_placed_alike, is_sharded, local, sharding_of
from torchweld._engine import reference, tables
from torchweld._engine.quantization import CODE_DTYPES, scale_name
from torchweld._engine.rule import NO_FLAGS, Flags, Rule, Spread, Sweep


class Member(NamedTuple):
    """One tensor, named "target", with its companions."""

    slot: int  # Its place in the caller's list.
    tensors: dict[str, Tensor]  # Of the target's shape.
    extras: Mapping[str, Tensor] = MappingProxyType({})  # Of other shapes, and contiguous.
    flags: Flags = NO_FLAGS
    row: int = 0  # Its group's row of numbers.
    identity: int = 0  # Seeds its stochastic rounding, alike on every rank and after a resume.


@dataclasses.dataclass
class Controls:
    """What all the sweeps of one step share. The tensors are scalars."""

    names: tuple[str, ...] = ()
    numbers: Callable[[torch.device, torch.dtype], Tensor] | None = None
    unscale: Tensor | None = None
    clip: Tensor | None = None
    skip: Tensor | None = None


class Bucket:
    """Members that agree in device, dtypes, flags and sharding."""

    def __init__(self, members: Sequence[Member], on_kernels: bool, sharding: Sharding | None) -> None:
        self._backend: Any = reference
        if on_kernels:
            from torchweld._engine import kernels

            self._backend = kernels
        first = members[0]
        target = first.tensors["target"]
        self.on_kernels, self.sharding, self.flags, self.device = on_kernels, sharding, first.flags, target.device
        self.dtype = torch.float64 if target.dtype in (torch.float64, torch.complex128) else torch.float32
        self.slots = [member.slot for member in members]
        self.identities = [member.identity for member in members]
        self.rows = [member.row for member in members]
        self.shapes = [member.tensors["target"].shape for member in members]
        self.local_shapes = [local(member.tensors["target"]).shape for member in members]
        self.local_strides = [local(member.tensors["target"]).stride() for member in members]
        self.placements = [getattr(member.tensors["target"], "placements", ()) for member in members]
        self.controls = Controls()
        self._places = self._backend.places(self.rows, self.identities, self.device)
        self._columns: dict[str, Any] = {}
        for name in first.tensors:
            self.attach(name, [local(member.tensors[name]) for member in members])
        for name in first.extras:
            self.attach(name, [local(member.extras[name]) for member in members])

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def attach(self, name: str, tensors: Sequence[Tensor], same_sizes: bool = False) -> None:
        """Adds or replaces a column. The caller keeps the tensors alive."""
        self._columns[name] = self._backend.column(tensors, self._columns[name].sizes if same_sizes else None)

    def move(self, name: str, addresses: Sequence[int]) -> None:
        """Points a column on the kernels at like tensors elsewhere. `addresses` are those of the caller's list."""
        self._columns[name].move([addresses[slot] for slot in self.slots])

    def update(self, rule: Rule, **columns: Any) -> None:
        """Writes the rule's result to the target. The keywords are those of `_run`."""
        self._run(rule, 0, False, **columns)

    def measure(self, rule: Rule, terms: int = 1, largest: bool = False, **columns: Any) -> Tensor:
        """`[members, terms]`: the rule's terms, summed over each whole tensor."""
        sums = self._run(rule, terms, largest, **columns)
        if self.sharding is not None:
            self.sharding.all_reduce(sums, largest)
        return sums

    def line_sums(self, name: str, shapes: Sequence[tuple[int, int, int]]) -> Tensor:
        """Sums the middle axis of each local tensor, seen in its shape, end to end."""
        return self._lines().line_sums(self._columns[name], shapes, False, self.flags, None, None)

    def factor_sums(self, shapes: Sequence[tuple[int, int, int]]) -> tuple[Tensor, Tensor]:
        """The sums of each row and of each column of the squared local gradients, seen as batches of matrices."""
        scales = self._here(self.controls.unscale), self._here(self.controls.clip)
        return self._lines().factor_sums(self._columns["grad"], shapes, self.flags, *scales)

    def counts(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Some whole numbers for each member, as a rule takes them in `sums`."""
        flat = tables.integers([count for row in rows for count in row], self.device)
        return flat.view(len(rows), -1).to(self.dtype)

    def _lines(self) -> Any:
        if not self.on_kernels:
            return reference
        from torchweld._engine import line_kernels

        return line_kernels

    def _here(self, scalar: Tensor | None) -> Tensor | None:
        return scalar if scalar is None or scalar.device == self.device else scalar.to(self.device)

    def _run(
        self,
        rule: Rule,
        terms: int,
        largest: bool,
        target: str = "target",
        grad: str = "grad",
        state: Sequence[str] = (),
        spread: Sequence[Spread] = (),
        scalars: Sequence[str] = (),
        sums: Tensor | None = None,
        flags: Flags | None = None,
    ) -> Any:
        """Columns are given by name. Only the column "grad" is unscaled and clipped."""
        columns, controls = self._columns, self.controls
        if flags is None:
            flags = self.flags if target == "target" else NO_FLAGS
        is_gradient = grad == "grad"
        sweep = Sweep(
            rule, flags, columns[target], columns.get(flags.precision or ""), columns[grad],
            columns["mask"] if flags.masked else None,
            tuple(columns[name] for name in state),
            tuple(part._replace(column=columns[part.column]) for part in spread),
            tuple(columns[name] for name in scalars), sums, self._places,
            controls.numbers(self.device, self.dtype) if controls.numbers else None, controls.names,
            self._here(controls.unscale) if is_gradient else None, self._here(controls.clip) if is_gradient else None,
            self._here(controls.skip), terms, largest,
            tuple(columns[name] for name in map(scale_name, state) if name in columns),
        )  # fmt: skip
        return self._backend.run(sweep)


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _fits_kernels(member: Member, row_major: bool) -> bool:
    tensors = [local(tensor) for tensor in member.tensors.values()]
    target = tensors[0]
    if not use_kernels(target) or any(
        tensor.dtype not in (*KERNEL_DTYPES, *CODE_DTYPES, torch.int16, torch.bool) for tensor in tensors
    ):
        return False
    if any(map(Tensor.is_neg, tensors)):
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    axes = [axis for axis, size in enumerate(target.shape) if size > 1]
    alike = all(tensor.stride(axis) == target.stride(axis) for tensor in tensors for axis in axes)
    return alike and not row_major and _is_dense(target)


def sort_into_buckets(members: Iterable[Member], row_major: bool = False) -> list[Bucket]:
    """Kernels pair elements by their place in memory. A member whose layouts forbid that runs on the reference."""
    kinds: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        if any(map(is_sharded, member.tensors.values())):
            check_placed_alike(member.tensors)
        target = member.tensors["target"]
        dtypes = tuple((name, tensor.dtype) for name, tensor in {**member.tensors, **member.extras}.items())
        # A shard's layout differs between ranks, which must make the same buckets to issue the same collectives.
        fits = None if is_sharded(target) else _fits_kernels(member, row_major)
        kinds.setdefault((fits, sharding_of(target), target.device, member.flags, dtypes), []).append(member)
    return [
        Bucket(alike, all(_fits_kernels(member, row_major) for member in alike) if fits is None else fits, sharding)
        for (fits, sharding, *_), alike in kinds.items()
    ]


def total(parts: Sequence[Tensor], largest: bool = False) -> Tensor:
    """The sum or maximum of every element of several buckets' measurements, on the first one's device."""
    values = parts[0] if len(parts) == 1 else torch.cat([part.flatten().to(parts[0].device) for part in parts])
    return values.max() if largest else values.sum()
