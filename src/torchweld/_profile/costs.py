"""The least that an op must move and compute, from the shapes of its arguments.

Bytes count each input and output once. FLOPs count only products, convolutions and attention: the rest of the
arithmetic never sets a GPU's pace.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchweld._profile.events import Call, Operand


class Cost(NamedTuple):
    bytes: int | None
    flops: int = 0
    dtype: torch.dtype | None = None  # That of the products' factors.


_Rule = Callable[..., Cost]
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite")
_UNTAGGED_POINTWISE = (
    "masked_fill", "hardswish", "hardswish_backward", "hardtanh", "hardtanh_backward", "hardsigmoid",
    "hardsigmoid_backward", "leaky_relu", "leaky_relu_backward", "elu", "elu_backward", "mse_loss_backward", "tril",
    "triu", "flip", "roll", "cumsum",
)  # fmt: skip


def operands(arguments: Sequence[Any]) -> Iterator[Operand]:
    for argument in arguments:
        if isinstance(argument, Operand):
            yield argument
        elif isinstance(argument, list):
            yield from operands(argument)


def bytes_of(*arguments: Any) -> int:
    return sum(operand.nbytes for operand in operands(arguments))


def _whole(operand: Operand) -> int:
    return operand.numel * operand.dtype.itemsize


def _reads(*arguments: Any) -> Cost:
    return Cost(bytes_of(*arguments))


def _writes(target: Operand, *_: Any) -> Cost:
    return Cost(target.nbytes)


def _writes_like(*positions: int) -> _Rule:
    """Reads every argument, and writes results of the sizes of these."""
    return lambda *arguments: Cost(bytes_of(*arguments) + sum(map(_whole, operands([arguments[i] for i in positions]))))


def _pointwise(name: str, *arguments: Any) -> Cost:
    tensors = list(dict.fromkeys(operands(arguments)))  # `x * x` reads `x` once.
    axes = range(1, 1 + max(len(tensor.shape) for tensor in tensors))
    count = math.prod(max(t.shape[-axis] for t in tensors if len(t.shape) >= axis) for axis in axes)
    width = max(tensor.dtype.itemsize for tensor in [t for t in tensors if t.shape] or tensors)
    written = tensors[0].nbytes if name.endswith("_") else count * (1 if name in _COMPARISONS else width)
    return Cost(bytes_of(tensors) + written)


def _product(left: Operand, right: Operand, *_: Any) -> Cost:
    results = math.prod(left.shape[:-1]) * (right.shape[-1] if len(right.shape) > 1 else 1)
    return Cost(bytes_of(left, right) + results * left.dtype.itemsize, 2 * results * left.shape[-1], left.dtype)


def _product_and_sum(addend: Operand, left: Operand, right: Operand, *_: Any) -> Cost:
    cost = _product(left, right)
    return cost._replace(bytes=(cost.bytes or 0) + addend.nbytes)


def _convolution(input: Operand, weight: Operand, _bias: Any, *options: Any) -> Cost:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    places = input.shape[0]
    for axis, (size, taps) in enumerate(zip(input.shape[2:], weight.shape[2:], strict=True)):
        step, pad, gap, extra = (values[axis % len(values)] for values in (stride, padding, dilation, output_padding))
        reach = gap * (taps - 1) + 1 - 2 * pad
        places *= (size - 1) * step + reach + extra if transposed else (size - reach) // step + 1
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    uses = input.numel // input.shape[1] if transposed else places
    written = places * channels * input.dtype.itemsize
    return Cost(bytes_of(input, weight) + written, 2 * uses * weight.numel, input.dtype)


def _convolution_backward(grad: Operand, input: Operand, weight: Operand, *options: Any) -> Cost:
    transposed, (wants_input, wants_weight, _) = options[4], options[7]
    narrow = input if transposed else grad
    flops = 2 * narrow.numel // narrow.shape[1] * weight.numel * (wants_input + wants_weight)
    return Cost(grad.nbytes + bytes_of(input, weight) * (wants_input + wants_weight), flops, input.dtype)


def attention_flops(query: Operand, key: Operand, value: Operand, is_causal: bool, backward: bool) -> int:
    """For `[batch, heads, tokens, size]`. Backward makes the scores again, and four products of its own."""
    queries, keys, size, value_size = query.shape[-2], key.shape[-2], query.shape[-1], value.shape[-1]
    shared = min(queries, keys)
    pairs = shared * (shared + 1) // 2 + (queries - shared) * keys if is_causal else queries * keys
    return 2 * math.prod(query.shape[:-2]) * pairs * (3 * size + 2 * value_size if backward else size + value_size)


def _attention(name: str, *arguments: Any) -> Cost:
    backward = name.endswith("backward")
    names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
    query, key, value = arguments[backward : backward + 3]
    written = bytes_of(query, key, value) if backward else _whole(query) // query.shape[-1] * value.shape[-1]
    flops = attention_flops(query, key, value, arguments[names.index("is_causal")], backward)
    return Cost(bytes_of(*arguments) + written, flops, query.dtype)


def looked_up(table: Operand, ids: Operand) -> int:
    return ids.numel * math.prod(table.shape[1:]) * table.dtype.itemsize


def _embedding_backward(grad: Operand, ids: Operand, rows: int, *_: Any) -> Cost:
    return Cost(bytes_of(grad, ids) + rows * grad.shape[-1] * grad.dtype.itemsize)


def _softmax(input: Operand, _dim: int, to_float: bool, *_: Any) -> Cost:
    return Cost(input.nbytes + input.numel * (4 if to_float else input.dtype.itemsize))


def _picked(scores: Operand, target: Operand, *_: Any) -> Cost:
    return Cost(target.nbytes + target.numel * scores.dtype.itemsize)


def _pool(input: Operand, _window: Any, stride: Any, *_: Any) -> Cost:
    """With an int64 index for each result."""
    strides = stride or _window
    return Cost(input.nbytes + input.numel // (strides[0] * strides[-1]) * (input.dtype.itemsize + 8))


def _fused_optimizer(params: list[Operand], grads: list[Operand], *state: Any) -> Cost:
    return Cost(bytes_of(grads) + 2 * bytes_of(params, *state))


_FAMILIES: list[tuple[str, _Rule]] = [
    ("mm bmm mv dot _int_mm _scaled_mm", _product),
    ("addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation", _product_and_sum),
    ("convolution", _convolution),
    ("convolution_backward", _convolution_backward),
    ("copy_ _foreach_copy_ _foreach_norm _foreach_max", _reads),
    ("fill_ zero_ normal_ uniform_ bernoulli_ random_", _writes),
    ("_foreach_zero_", _reads),
    ("native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm cat", _writes_like(0)),
    ("native_layer_norm_backward native_group_norm_backward native_batch_norm_backward", _writes_like(0)),
    ("cudnn_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward", _writes_like(0)),
    ("_softmax_backward_data _log_softmax_backward_data", _writes_like(0)),
    ("_amp_foreach_non_finite_check_and_unscale_", _writes_like(0)),
    ("_softmax _log_softmax", _softmax),
    ("native_dropout", lambda input, *_: Cost(2 * input.nbytes + input.numel)),
    ("nll_loss_forward nll_loss2d_forward", _picked),
    ("nll_loss_backward nll_loss2d_backward", lambda _grad, scores, *_: Cost(_whole(scores))),
    ("embedding", lambda table, ids, *_: Cost(ids.nbytes + 2 * looked_up(table, ids))),
    ("_embedding_bag _embedding_bag_forward_only", lambda table, ids, *_: Cost(ids.nbytes + looked_up(table, ids))),
    ("embedding_dense_backward", _embedding_backward),
    ("max_pool2d_with_indices", _pool),
    ("max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward", _reads),
    ("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_", _fused_optimizer),
]
_RULES = {name: rule for names, rule in _FAMILIES for name in names.split()}


@functools.cache
def _rule(name: str) -> _Rule | None:
    if name in _RULES:
        return _RULES[name]
    if name.startswith("_foreach_"):
        return _writes_like(0)
    if name.startswith("_scaled_dot_product_") and "math" not in name:
        return functools.partial(_attention, name)
    packet = getattr(torch.ops.aten, name, None)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags} if packet else set()
    # Some overloads of `max` and `min` are pointwise too.
    if torch.Tag.reduction in tags:
        return _reads
    if torch.Tag.pointwise in tags or name.removesuffix("_") in _UNTAGGED_POINTWISE:
        return functools.partial(_pointwise, name)
    return None


def torch_cost(call: Call) -> Cost | None:
    """None for an op with no rule, and for one that only calls others."""
    if call.keywords.get("kernel_backend") == "triton":  # Inductor's, whose arguments include its results.
        return Cost(bytes_of(*call.arguments), *_inductor_flops(call))
    rule = _rule(call.name.removeprefix("aten::")) if call.name.startswith("aten::") else None
    try:
        return rule(*call.arguments) if rule else None
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return Cost(None)  # The trace lacks a shape, as of a sparse or nested tensor.


def _inductor_flops(call: Call) -> tuple[int, torch.dtype | None]:
    flops, first = int(call.keywords.get("kernel_flop") or 0), next(operands(call.arguments), None)
    return (flops, first.dtype) if flops and first and first.dtype.is_floating_point else (0, None)
