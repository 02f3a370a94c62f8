"""The multi-tensor kernel. Each program finds its tensor in a table and takes one chunk of it."""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import Kernel, cdiv
from torchweld._engine import kernel_math, observers, tables
from torchweld._engine.rounding_kernels import join_weight, nearest, split_remainder, stochastic
from torchweld._engine.rule import Sweep, preprocess_gradient, record_type

CHUNK, WARPS = 4096, 8
_MOST_TERMS = tl.constexpr(4)
# The rules that serve several ops, by what a reader of a profile would look for.
_OP_NAMES = {"square_gradient": "l2_norm", "absolute_gradient": "max_norm", "take_gradient": "scale_copy"}


def op_name(rule: Any) -> str:
    """The first words of the name of a kernel that runs this compiled rule."""
    name = rule.fn.__name__.lstrip("_").removesuffix("_rule").removesuffix("_step")
    return _OP_NAMES.get(name, name)


@functools.cache
def compile_rule(function: Callable[..., Any]) -> Any:
    """The same source as a Triton function, in which `torch` means `kernel_math`."""
    scope = {"__name__": function.__module__, "tl": tl, "torch": kernel_math, "Any": tl.tensor}
    for name in {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}:
        if isinstance(helper := function.__globals__.get(name), types.FunctionType):
            scope[name] = compile_rule(helper)
    return triton.jit(types.FunctionType(function.__code__, scope, function.__name__))


preprocess = compile_rule(preprocess_gradient)


class Column:
    """The addresses of a list of tensors of one dtype. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Tensor], sizes: Sequence[int] | None = None) -> None:
        observers.note_tensors(tensors)
        self.device = tensors[0].device
        self.sizes = list(map(Tensor.numel, tensors)) if sizes is None else sizes
        # Viewed as the tensors' dtype, the table tells the kernel what its addresses point to.
        dtype = torch.int8 if tensors[0].dtype == torch.bool else tensors[0].dtype
        self.addresses = tables.integers(tables.addresses_of(tensors), self.device).view(dtype)

    @functools.cached_property
    def chunks(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each chunk's tensor, each tensor's first chunk (and the end of the last), and each tensor's size."""
        counts = [cdiv(size, CHUNK) for size in self.sizes]
        firsts = [0, *itertools.accumulate(counts)]
        device = self.device
        return tables.owners(counts, device), tables.integers(firsts, device), tables.integers(self.sizes, device)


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


@triton.jit
def _merge(totals: tl.tensor, more: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:
        merged = tl.maximum(totals, more, tl.PropagateNan.ALL)
    else:
        merged = totals + more
    return merged


@triton.jit
def _reduce(terms: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:
        # Compared as integers, non-negative floats keep their order, and a NaN beats them all.
        total = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0).to(tl.float32, bitcast=True)
    else:
        total = tl.sum(terms, 0)
    return total


@triton.jit
def _broadcast(spread: tl.tuple, start: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """With no mask, spans and periods are multiples of four, so four elements share their divisions."""
    source, span, lane = spread[0], spread[1], tl.arange(0, COUNT)
    run: tl.constexpr = 4 if mask is None else 1
    first = tl.cast(start, span.dtype) + lane // run * run
    if len(spread) == 2:
        pointer = source + first // span
    elif mask is None:
        pointer = tl.multiple_of(source, 16) + (first // span * spread[2] + first % spread[2]) // 4 * 4 + lane % 4
    else:
        pointer = source + first // span * spread[2] + first % spread[2]
    return tl.load(pointer, mask=mask).to(tl.float32)


@triton.jit
def _apply_rule(
    pointers: tl.tuple,
    spread: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor,
    context: tl.tuple,
    RULE: tl.constexpr,
    ON: tl.constexpr,
    TERMS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """Applies the rule to one block. Loads that the rule does not use are dropped by the compiler."""
    t, h, unscale, clip, seed = context
    weight = tl.load(pointers[0], mask=mask)
    p = join_weight(weight, tl.load(pointers[1], mask=mask), ON)
    g = preprocess(tl.load(pointers[2], mask=mask).to(tl.float32), unscale, clip, ON)
    if ON.masked:
        kept = tl.load(pointers[len(pointers) - 1], mask=mask) != 0
        p, g = tl.where(kept, p, 0.0), tl.where(kept, g, 0.0)
    state: tl.tuple = ()
    for index in tl.static_range(3, len(pointers) - ON.masked):
        state = state + (tl.load(pointers[index], mask=mask).to(tl.float32),)
    for index in tl.static_range(len(spread)):
        state = state + (_broadcast(spread[index], start, mask, weight.shape[0]),)

    result, new_state = RULE(p, g, state, t, h, ON)

    if ON.masked and TERMS == 0:
        result = tl.where(kept, result, 0.0)
    for index in tl.static_range(len(new_state)):
        if ON.stochastic_state:
            moment = stochastic(new_state[index], pointers[3 + index].dtype.element_ty, seed, start, 1 + index)
        else:
            moment = nearest(new_state[index], pointers[3 + index].dtype.element_ty)
        tl.store(pointers[3 + index], moment, mask=mask)
    totals = tl.zeros((_MOST_TERMS,), tl.float32)
    if TERMS > 0:
        for index in tl.static_range(TERMS):
            terms = result[index]
            if mask is not None:
                terms = tl.where(mask, terms, 0.0)
            totals = tl.where(tl.arange(0, _MOST_TERMS) == index, _reduce(terms, LARGEST), totals)
    elif ON.precision == "remainder":
        weight, remainder = split_remainder(result)
        tl.store(pointers[0], weight, mask=mask)
        tl.store(pointers[1], remainder, mask=mask)
    elif ON.precision == "stochastic":
        tl.store(pointers[0], stochastic(result, weight.dtype, seed, start, 0), mask=mask)
    else:
        tl.store(pointers[0], nearest(result, weight.dtype), mask=mask)
        if ON.precision == "master":
            tl.store(pointers[1], result, mask=mask)
    return totals


@Kernel.named(lambda RULE: f"{op_name(RULE)}_step_kernel")
def multi_tensor_step_kernel(
    owners: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    identities: tl.tensor,
    columns: tl.tensor,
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
) -> None:
    """Applies a rule to one chunk of one tensor, and writes the result or the chunk's share of some sums.

    One launch serves all the tensors, and unscaling, clipping, masks and rounding share its one pass over memory. A
    whole, aligned chunk takes 16-byte loads with no mask.
    """
    chunk = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + chunk)
    start = (chunk - tl.load(firsts + owner)) * CHUNK
    end = tl.minimum(tl.load(sizes + owner), start + CHUNK)
    if skip is not None:
        end = tl.where(tl.load(skip) != 0, start, end)

    addresses: tl.tuple = ()
    misaligned = end - start - CHUNK
    for index in tl.static_range(len(columns)):
        addresses = addresses + (address(columns[index], owner),)
        misaligned |= addresses[index] & 15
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

    if misaligned == 0:
        wide: tl.tuple = ()
        for index in tl.static_range(len(columns)):
            base = tl.multiple_of(addresses[index].to(columns[index].dtype), 16)
            wide = wide + (base + start + tl.arange(0, CHUNK),)
        totals = _apply_rule(wide, sources, start, None, context, RULE, ON, TERMS, LARGEST)
    else:
        # Smaller blocks keep this rare path from setting the kernel's register count.
        totals = tl.zeros((_MOST_TERMS,), tl.float32)
        for first in range(start, end, CHUNK // 4):
            lane = tl.arange(0, CHUNK // 4)
            narrow: tl.tuple = ()
            for index in tl.static_range(len(columns)):
                narrow = narrow + (addresses[index].to(columns[index].dtype) + first + lane,)
            more = _apply_rule(
                narrow, sources, first, lane < (end - first).to(tl.int32), context, RULE, ON, TERMS, LARGEST
            )
            totals = _merge(totals, more, LARGEST)
    if TERMS > 0:
        term = tl.arange(0, _MOST_TERMS)
        tl.store(partials + chunk * TERMS + term, totals, mask=term < TERMS)


@Kernel
def multi_tensor_step_total_kernel(
    partials: tl.tensor, firsts: tl.tensor, sums: tl.tensor, TERMS: tl.constexpr, LARGEST: tl.constexpr
) -> None:
    """Adds up each tensor's partial sums. A second launch, in place of atomics, makes norms repeat bit for bit."""
    owner, term = tl.program_id(0) // TERMS, tl.program_id(0) % TERMS
    end = tl.load(firsts + owner + 1)
    totals = tl.zeros((2048,), tl.float32)
    for first in range(tl.load(firsts + owner), end, 2048):
        chunk = first + tl.arange(0, 2048)
        totals = _merge(totals, tl.load(partials + chunk * TERMS + term, mask=chunk < end, other=0.0), LARGEST)
    tl.store(sums + tl.program_id(0), _reduce(totals, LARGEST))


def run(sweep: Sweep) -> Tensor | None:
    target: Column = sweep.target
    device, terms = target.device, sweep.terms
    owners, firsts, sizes = target.chunks
    parts = target, sweep.low_bits or target, sweep.grad, *sweep.state, sweep.mask
    columns = tuple(part.addresses for part in parts if part is not None)
    spread = tuple(
        (source.addresses, *(tables.integers(counts, device) for counts in (spans, periods) if counts))
        for source, spans, periods in sweep.spread
    )
    partials = owners.new_empty(len(owners), terms, dtype=torch.float32) if terms else None
    multi_tensor_step_kernel(
        len(owners), owners, firsts, sizes, *sweep.places, columns, spread,
        tuple(part.addresses for part in sweep.scalars), sweep.sums, sweep.numbers,
        sweep.unscale, sweep.clip, sweep.skip, partials,
        RULE=compile_rule(sweep.rule), ON=sweep.flags, RECORD=record_type(sweep.names),
        SUMS=0 if sweep.sums is None else sweep.sums.shape[1], TERMS=terms, LARGEST=sweep.largest,
        INDEX=tl.int64 if spread and max(target.sizes) > 2**31 - CHUNK else tl.int32, CHUNK=CHUNK, num_warps=WARPS,
    )  # fmt: skip
    if partials is None:
        return None
    sums = partials.new_empty(len(target.sizes), terms)
    multi_tensor_step_total_kernel(sums.numel(), partials, firsts, sums, TERMS=terms, LARGEST=sweep.largest)
    return sums
