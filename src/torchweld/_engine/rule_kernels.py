"""A rule as a Triton function, and how a program of the multi-tensor kernel applies it to blocks of one tensor."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from torchweld._engine import kernel_math
from torchweld._engine.quantization_kernels import load_quantized, store_quantized
from torchweld._engine.rounding_kernels import join_weight, nearest, split_remainder, stochastic
from torchweld._engine.rule import preprocess_gradient

MOST_TERMS = tl.constexpr(4)


@functools.cache
def compile_rule(function: Callable[..., Any]) -> Any:
    """The same source as a Triton function, in which `torch` means `kernel_math`."""
    scope = {"__name__": function.__module__, "tl": tl, "torch": kernel_math, "Any": tl.tensor}
    for name in {step.argval for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL"}:
        if isinstance(helper := function.__globals__.get(name), types.FunctionType):
            scope[name] = compile_rule(helper)
    return triton.jit(types.FunctionType(function.__code__, scope, function.__name__))


preprocess = compile_rule(preprocess_gradient)


@triton.jit
def merge_terms(totals: tl.tensor, more: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:
        merged = tl.maximum(totals, more, tl.PropagateNan.ALL)
    else:
        merged = totals + more
    return merged


@triton.jit
def reduce_terms(terms: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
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
    scales: tl.tuple,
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
        if len(scales) > 0:
            state = state + (load_quantized(pointers[index], scales[index - 3], start, mask),)
        else:
            state = state + (tl.load(pointers[index], mask=mask).to(tl.float32),)
    for index in tl.static_range(len(spread)):
        state = state + (_broadcast(spread[index], start, mask, weight.shape[0]),)

    result, new_state = RULE(p, g, state, t, h, ON)

    if ON.masked and TERMS == 0:
        result = tl.where(kept, result, 0.0)
    for index in tl.static_range(len(new_state)):
        place, moment = pointers[3 + index], new_state[index]
        if len(scales) > 0:
            store_quantized(place, scales[index], start, mask, moment, seed, index)
        elif ON.stochastic_state:
            tl.store(place, stochastic(moment, place.dtype.element_ty, seed, start, 1 + index), mask=mask)
        else:
            tl.store(place, nearest(moment, place.dtype.element_ty), mask=mask)
    totals = tl.zeros((MOST_TERMS,), tl.float32)
    if TERMS > 0:
        for index in tl.static_range(TERMS):
            terms = result[index]
            if mask is not None:
                terms = tl.where(mask, terms, 0.0)
            totals = tl.where(tl.arange(0, MOST_TERMS) == index, reduce_terms(terms, LARGEST), totals)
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


@triton.jit
def apply_wide(
    tensors: tl.tuple,
    start: tl.tensor,
    context: tl.tuple,
    RULE: tl.constexpr,
    ON: tl.constexpr,
    TERMS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Applies the rule to one whole, aligned block."""
    addresses, columns, scales, spread = tensors
    pointers: tl.tuple = ()
    for index in tl.static_range(len(columns)):
        if len(scales) > 0 and columns[index].dtype.element_ty.primitive_bitwidth == 8:
            # Eight codes to a thread, as with 16-bit weights. Sixteen would shuffle those through shared memory.
            base = tl.multiple_of(addresses[index].to(columns[index].dtype), 8)
        else:
            base = tl.multiple_of(addresses[index].to(columns[index].dtype), 16)
        pointers = pointers + (base + start + tl.arange(0, BLOCK),)
    return _apply_rule(pointers, scales, spread, start, None, context, RULE, ON, TERMS, LARGEST)


@triton.jit
def apply_masked(
    tensors: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    context: tl.tuple,
    RULE: tl.constexpr,
    ON: tl.constexpr,
    TERMS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Applies the rule to any range of elements, at any alignment."""
    addresses, columns, scales, spread = tensors
    totals = tl.zeros((MOST_TERMS,), tl.float32)
    for first in range(start, end, BLOCK):
        lane = tl.arange(0, BLOCK)
        pointers: tl.tuple = ()
        for index in tl.static_range(len(columns)):
            pointers = pointers + (addresses[index].to(columns[index].dtype) + first + lane,)
        mask = lane < (end - first).to(tl.int32)
        more = _apply_rule(pointers, scales, spread, first, mask, context, RULE, ON, TERMS, LARGEST)
        totals = merge_terms(totals, more, LARGEST)
    return totals
