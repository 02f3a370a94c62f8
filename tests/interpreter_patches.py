"""Makes Triton's interpreter round as a GPU does, and spares it work that changes no result.

Without the patches that only spare work, a kernel takes about four times as long.
"""

import dataclasses
import functools

import numpy as np
import torch
from triton.language import core, semantic
from triton.runtime import interpreter


def apply():
    _sum_as_a_tree()
    _multiply_as_tensor_cores_do()
    _patch_triton_language_once_per_launch()
    _skip_unread_overflow_checks()
    _remember_numpy_dtypes()
    _remember_tile_types()
    _remember_operand_types()


def _sum_as_a_tree():
    """A GPU sums a tile pairwise. NumPy does so only along an axis that is adjacent in memory."""

    def pairwise(reduction, input):
        data, axis = input.handle.data, reduction.axis
        if axis is not None:
            data = np.moveaxis(np.moveaxis(data, axis, -1).copy(), -1, axis)
        return reduction.to_tensor(np.sum(data, axis=axis, keepdims=reduction.keep_dims), input.dtype)

    interpreter.ReduceOps.sum = pairwise


def _decoded(tile):
    """The interpreter loses FP8's NaNs, and some of e5m2's smallest values."""
    dtype = torch.float8_e5m2 if tile.dtype.scalar.is_fp8e5() else torch.float8_e4m3fn
    return interpreter.TensorHandle(torch.tensor(tile.data).view(dtype).float().numpy(), core.float32)


def _multiply_as_tensor_cores_do():
    """They add 16 exact products at a time to the sum, alike all over a tile. Attention's backward counts on that.

    On some CPUs, NumPy's BLAS rounds one dot product differently from place to place in the tile.
    """
    blas_dot = interpreter.InterpreterBuilder.create_dot

    def dot(builder, a, b, accumulator, *options):
        if a.dtype.scalar.is_fp8():
            a, b = _decoded(a), _decoded(b)
        if a.data.dtype != np.float16:
            return blas_dot(builder, a, b, accumulator, *options)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), accumulator.data
        for first in range(0, left.shape[-1], 16):
            total = (total + left[..., first : first + 16] @ right[..., first : first + 16, :]).astype(total.dtype)
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _patch_triton_language_once_per_launch():
    """The interpreter patches `triton.language` again on every call of a device function, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        family = function.__module__ if function.__module__.startswith("triton") else "ours"
        if family not in patched:
            patched[family] = patch(function)
        return patched[family]

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_unread_overflow_checks():
    """It repeats each integer operation in 64 bits, for an assertion that only its debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_dtypes():
    """It builds the whole table for each lookup. Pointer and block types have no hash."""
    look_up = interpreter._get_np_dtype
    remembered = functools.cache(look_up)
    interpreter._get_np_dtype = lambda dtype: (remembered if dtype.__hash__ else look_up)(dtype)


def _remember_tile_types():
    """Each operation checks, names and wraps its result's shape anew, although a kernel has only a few."""
    make_type, make_tensor, types, tensors = core.block_type.__init__, core.tensor.__init__, {}, {}

    def init_type(block, element, shape):
        key = (element.name, *shape)
        if key not in types:
            make_type(block, element, shape)
            types[key] = vars(block).copy()
        vars(block).update(types[key])

    def init_tensor(tensor, handle, type):
        if type.name not in tensors:
            make_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor).copy()
        vars(tensor).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = init_type, init_tensor


def _remember_operand_types():
    """It works out each operation's promotion and broadcast anew. They depend only on the types, and on constants."""
    unify, seen = semantic.TritonSemantic.binary_op_type_checking_impl, {}

    def kind(operand):
        return operand.type.name if isinstance(operand, core.tensor) else (type(operand), repr(operand))

    def conform(rules, operand, like):
        if not isinstance(operand, core.tensor):
            return like
        if operand.dtype.name != like.dtype.name:
            operand = rules.cast(operand, like.dtype)
        if operand.type.name == like.type.name:
            return operand
        spread = np.broadcast_to(operand.handle.data, like.handle.data.shape)
        return core.tensor(interpreter.TensorHandle(spread, operand.handle.dtype), like.type)

    def unify_as_before(rules, left, right, *flags, **named):
        key = (kind(left), kind(right), *flags, *named.items())
        if key in seen:
            return conform(rules, left, seen[key][0]), conform(rules, right, seen[key][1])
        if len(seen) > 4096:  # A loop's counter is a new constant on each turn.
            seen.clear()
        seen[key] = unify(rules, left, right, *flags, **named)
        return seen[key]

    semantic.TritonSemantic.binary_op_type_checking_impl = unify_as_before
