"""The multi-tensor kernel. Each program finds its tensor in a table and takes one chunk of it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import Kernel, cdiv
from torchweld._engine import observers, tables
from torchweld._engine.rule import Sweep, record_type
from torchweld._engine.rule_kernels import MOST_TERMS, apply_masked, apply_wide, compile_rule, merge_terms, reduce_terms

_TILING = {"CHUNK": 4096, "BLOCK": 4096, "STAGES": 1, "num_warps": 8}
# With 8-bit state, arithmetic takes nearly as long as memory. So a program prefetches blocks while it works on others.
_QUANTIZED_TILING = {"CHUNK": 16384, "BLOCK": 1024, "STAGES": 3, "num_warps": 4}
# The rules that serve several ops, by what a reader of a profile would look for.
_OP_NAMES = {"square_gradient": "l2_norm", "absolute_gradient": "max_norm", "take_gradient": "scale_copy"}


def op_name(rule: Any) -> str:
    """The first words of the name of a kernel that runs this compiled rule."""
    name = rule.fn.__name__.lstrip("_").removesuffix("_rule").removesuffix("_step")
    return _OP_NAMES.get(name, name)


class Column:
    """The addresses of a list of tensors of one dtype. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Tensor], sizes: Sequence[int] | None = None) -> None:
        observers.note_tensors(tensors)
        self.device = tensors[0].device
        self.sizes = list(map(Tensor.numel, tensors)) if sizes is None else sizes
        # Viewed as the tensors' dtype, the table tells the kernel what its addresses point to.
        dtype = torch.int8 if tensors[0].dtype == torch.bool else tensors[0].dtype
        self.addresses = tables.integers(tables.addresses_of(tensors), self.device).view(dtype)
        self._chunks: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def move(self, addresses: Sequence[int]) -> None:
        self.addresses = tables.integers(addresses, self.device).view(self.addresses.dtype)

    def chunks(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's tensor, each tensor's first chunk (and the end of the last), and each tensor's size."""
        if length not in self._chunks:
            counts, device = [cdiv(size, length) for size in self.sizes], self.device
            firsts = tables.integers([0, *itertools.accumulate(counts)], device)
            self._chunks[length] = tables.owners(counts, device), firsts, tables.integers(self.sizes, device)
        return self._chunks[length]


column = Column


def places(rows: Sequence[int], identities: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    return tables.integers(rows, device), tables.integers(identities, device)


@triton.jit
def address(column: tl.tensor, owner: tl.tensor) -> tl.tensor:
    return tl.load(column.to(tl.pointer_type(tl.int64)) + owner)


@triton.jit
def load_scale(pointer: tl.tensor) -> tl.tensor:
    if pointer is None:
        scale = tl.full((), 1.0, tl.float32)
    else:
        scale = tl.load(pointer).to(tl.float32)
    return scale


@Kernel.named(lambda RULE: f"{op_name(RULE)}_step_kernel")
def multi_tensor_step_kernel(
    owners: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    identities: tl.tensor,
    columns: tl.tensor,
    scale_columns: tl.tensor,
    spread: tl.tensor,
    scalars: tl.tensor,
    sums: tl.tensor,
    numbers: tl.tensor,
    unscale: tl.tensor,
    clip: tl.tensor,
    skip: tl.tensor,
    partials: tl.tensor,
    RULE: tl.constexpr,
    ON: tl.constexpr,
    RECORD: tl.constexpr,
    SUMS: tl.constexpr,
    TERMS: tl.constexpr,
    LARGEST: tl.constexpr,
    INDEX: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Applies a rule to one chunk of one tensor, and writes the result or the chunk's share of some sums.

    One launch serves all the tensors, and unscaling, clipping, masks and rounding share its one pass over memory. A
    whole, aligned block takes 16-byte loads with no mask.
    """
    chunk = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + chunk)
    start = (chunk - tl.load(firsts + owner)) * CHUNK
    end = tl.minimum(tl.load(sizes + owner), start + CHUNK)
    if skip is not None:
        end = tl.where(tl.load(skip) != 0, start, end)

    addresses: tl.tuple = ()
    misaligned = end - start - CHUNK if BLOCK == CHUNK else tl.zeros((), tl.int64)
    for index in tl.static_range(len(columns)):
        addresses = addresses + (address(columns[index], owner),)
        misaligned |= addresses[index] & 15
    scales: tl.tuple = ()
    for index in tl.static_range(len(scale_columns)):
        place = address(scale_columns[index], owner)
        misaligned |= place & 3
        scales = scales + (place.to(scale_columns[index].dtype),)
    sources: tl.tuple = ()
    for index in tl.static_range(len(spread)):
        place, span = address(spread[index][0], owner), tl.load(spread[index][1] + owner)
        misaligned |= span & 3
        if len(spread[index]) == 2:
            sources = sources + ((place.to(spread[index][0].dtype), span.to(INDEX)),)
        else:
            period = tl.load(spread[index][2] + owner)
            misaligned |= period & 3 | place & 15
            sources = sources + ((place.to(spread[index][0].dtype), span.to(INDEX), period.to(INDEX)),)
    t: tl.tuple = ()
    for index in tl.static_range(len(scalars)):
        t = t + (tl.load(address(scalars[index], owner).to(scalars[index].dtype)).to(tl.float32),)
    for index in tl.static_range(SUMS):
        t = t + (tl.load(sums + owner * SUMS + index),)
    h: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(RECORD.count)):
        h = h + (tl.load(numbers + tl.load(rows + owner) * RECORD.count + index),)
    seed = tl.load(identities + owner) << 32
    if len(scalars) > 0:
        seed += t[0].to(tl.int64)
    context = (t, RECORD(*h), load_scale(unscale), load_scale(clip), seed)

    tensors = (addresses, columns, scales, sources)
    if BLOCK < CHUNK:
        rest = tl.where(misaligned == 0, end - (end - start) % BLOCK, start)
        totals = apply_masked(tensors, rest, end, context, RULE, ON, TERMS, LARGEST, BLOCK // 4)
        for first in tl.range(start, rest, BLOCK, num_stages=STAGES):
            more = apply_wide(tensors, tl.multiple_of(first, BLOCK), context, RULE, ON, TERMS, LARGEST, BLOCK)
            totals = merge_terms(totals, more, LARGEST)
    elif misaligned == 0:
        totals = apply_wide(tensors, start, context, RULE, ON, TERMS, LARGEST, BLOCK)
    else:
        # Smaller blocks keep this rare path from setting the kernel's register count.
        totals = apply_masked(tensors, start, end, context, RULE, ON, TERMS, LARGEST, BLOCK // 4)
    if TERMS > 0:
        term = tl.arange(0, MOST_TERMS)
        tl.store(partials + chunk * TERMS + term, totals, mask=term < TERMS)


@Kernel
def multi_tensor_step_total_kernel(
    partials: tl.tensor, firsts: tl.tensor, sums: tl.tensor, TERMS: tl.constexpr, LARGEST: tl.constexpr
) -> None:
    """Adds up each tensor's partial sums. A second launch, in place of atomics, makes norms repeat bit for bit."""
    owner, term = tl.program_id(0) // TERMS, tl.program_id(0) % TERMS
    end = tl.load(firsts + owner + 1)
    totals = tl.zeros((2048,), tl.float32)
    for first in tl.range(tl.load(firsts + owner), end, 2048, loop_unroll_factor=8):
        chunk = first + tl.arange(0, 2048)
        totals = merge_terms(totals, tl.load(partials + chunk * TERMS + term, mask=chunk < end, other=0.0), LARGEST)
    tl.store(sums + tl.program_id(0), reduce_terms(totals, LARGEST))


def run(sweep: Sweep) -> Tensor | None:
    target: Column = sweep.target
    device, terms = target.device, sweep.terms
    tiling = _QUANTIZED_TILING if sweep.scales else _TILING
    owners, firsts, sizes = target.chunks(tiling["CHUNK"])
    parts = target, sweep.low_bits or target, sweep.grad, *sweep.state, sweep.mask
    columns = tuple(part.addresses for part in parts if part is not None)
    scales = tuple(part.addresses for part in sweep.scales)
    spread = tuple(
        (source.addresses, *(tables.integers(counts, device) for counts in (spans, periods) if counts))
        for source, spans, periods in sweep.spread
    )
    partials = owners.new_empty(len(owners), terms, dtype=torch.float32) if terms else None
    multi_tensor_step_kernel(
        len(owners), owners, firsts, sizes, *sweep.places, columns, scales, spread,
        tuple(part.addresses for part in sweep.scalars), sweep.sums, sweep.numbers,
        sweep.unscale, sweep.clip, sweep.skip, partials,
        RULE=compile_rule(sweep.rule), ON=sweep.flags, RECORD=record_type(sweep.names),
        SUMS=0 if sweep.sums is None else sweep.sums.shape[1], TERMS=terms, LARGEST=sweep.largest,
        INDEX=tl.int64 if spread and max(target.sizes) > 2**31 - tiling["CHUNK"] else tl.int32, **tiling,
    )  # fmt: skip
    if partials is None:
        return None
    sums = partials.new_empty(len(target.sizes), terms)
    multi_tensor_step_total_kernel(sums.numel(), partials, firsts, sums, TERMS=terms, LARGEST=sweep.largest)
    return sums
