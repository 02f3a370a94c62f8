"""A convolution's bias, the convolutions that cuDNN does slowly or that are better as products, and max pooling."""

from typing import Any

import torch
from torch.fx import Node
from torch.nn.modules.utils import _pair

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import (
    channels_last_order,
    fake,
    is_channels_last,
    is_contiguous,
    is_dense_in,
    static,
)
from torchweld._accelerate.patterns.channel_norms import is_image
from torchweld._accelerate.steps.elementwise import activate
from torchweld._accelerate.steps.images import batch_norm, channel_affine, depthwise, max_pool, patch_embedding
from torchweld._accelerate.steps.linear import linear
from torchweld._ops.conv.depthwise.api import is_faster
from torchweld._ops.conv.max_pool.reference import Window

PIXELS = channels_last_order(4)
_SMALLEST_PATCH = 64  # Pixels. Below it, gathering the patches takes about as long as the convolution.


def bind_convolution(node: Node) -> Any:
    return ops.bind(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)


def _is_product(node: Node, call: Any) -> bool:
    """Only in 16 bits: in fp32, convolutions take TF32 by default and matrix products do not."""
    if not (ops.is_float(call.input) and ops.is_float(node) and fake(node).itemsize == 2 and call.groups == 1):
        return False
    plain = tuple(fake(call.weight).shape[2:]) == _pair(call.stride) == (1, 1) and _pair(call.padding) == (0, 0)
    return plain and is_channels_last(fake(call.input)) and is_channels_last(fake(node))


def _shares_input_with_residual(call: Any) -> bool:
    steps = (user for user in call.input.users if is_step(user, batch_norm))
    return any(step.kwargs.get("residual") is call.input and step.kwargs.get("activation") == "relu" for step in steps)


def pointwise_convolutions(graph: LayerGraph) -> None:
    """As a product, one can hand its bias to the next pass, or add a residual's gradient to its own."""
    for node in graph.find("conv2d"):
        call = bind_convolution(node)
        if call and _is_product(node, call) and (call.bias is not None or _shares_input_with_residual(call)):
            weight = call.weight
            if torch._prims_common.suggest_memory_format(fake(weight)) == torch.channels_last:
                weight = graph.view(node, "permute", weight, PIXELS)  # So that its gradient gets the same strides.
            options = {"weight": graph.view(node, "flatten", weight, 1), "bias": call.bias, "dtype": fake(node).dtype}
            input = graph.permuted(node, call.input, PIXELS)
            graph.replace_permuted(
                node, graph.step(node, linear, fake(node).permute(PIXELS), input=input, **options), PIXELS
            )


def _tiles_the_image(call: Any) -> bool:
    window = tuple(fake(call.weight).shape[2:])

    def each(option: Any) -> set[Any]:
        return set(option) if isinstance(option, tuple | list) else {option}

    stride = tuple(call.stride) if isinstance(call.stride, tuple | list) else (call.stride,) * len(window)
    return stride == window and call.groups == 1 and each(call.padding) == {0} and each(call.dilation) == {1}


def patch_embeddings(graph: LayerGraph) -> None:
    """With as few channels as an image has, cuDNN runs them without tensor cores. In fp32, products would too."""
    for node in graph.find(*ops.CONVOLUTIONS):
        call = bind_convolution(node)
        if not (call and ops.is_float(call.input) and ops.is_float(node) and fake(node).itemsize == 2):
            continue
        out, weight = fake(node), fake(call.weight)
        if None in map(static, weight.shape) or out.dim() != weight.dim() or not _tiles_the_image(call):
            continue
        channels_last = is_dense_in(out, channels_last_order(out.dim())) and not is_contiguous(out)
        if weight.shape[1] % 8 and weight.shape[2:].numel() >= _SMALLEST_PATCH:
            graph.note("patch embedding", node)
            options = {"bias": call.bias, "dtype": out.dtype, "channels_last": channels_last}
            graph.swap(node, patch_embedding, input=call.input, weight=call.weight, **options)


def depthwise_convolutions(graph: LayerGraph) -> None:
    for node in graph.find("conv2d"):
        call = bind_convolution(node)
        if not (call and ops.is_float(node) and ops.is_float(call.input) and is_channels_last(fake(call.input))):
            continue
        input, weight = fake(call.input), fake(call.weight)
        if static(input.shape[1]) != call.groups or not is_channels_last(fake(node)):
            continue
        if is_faster(input, weight, call.stride, call.padding, call.dilation):
            graph.note("depthwise convolution", node)
            options = {"bias": call.bias, "padding": call.padding, "dtype": fake(node).dtype}
            step = graph.step(node, depthwise, input=call.input, weight=call.weight, **options)
            graph.replace(node, graph.result(step, 0, fake(node)))


def biases(graph: LayerGraph) -> None:
    """cuDNN has no bias, so torch adds it in a pass of its own. The activation's pass can do that."""
    for step in graph.steps(activate):
        node: Any = step.kwargs["input"]
        if ops.op_of(node) not in ops.CONVOLUTIONS or step.kwargs.get("p") or not graph.feeds_only(node, step):
            continue
        call = bind_convolution(node)
        if call and call.bias is not None and is_image(node) and fake(node).dim() == fake(call.weight).dim():
            graph.note("convolution's bias + activation", node, step)
            options = {name: step.kwargs[name] for name in ("activation", "out_dtype")}
            graph.swap(step, channel_affine, input=node, weight=None, bias=call.bias, **options)
            node.args, node.kwargs = (), vars(call) | {"bias": None}


def max_pools(graph: LayerGraph) -> None:
    for node in graph.find("max_pool2d"):
        call = ops.bind(
            node, "input", "kernel_size", stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False
        )
        if not call or call.ceil_mode or set(_pair(call.dilation)) != {1} or not ops.is_float(node):
            continue
        sizes = [
            size for pair in (call.kernel_size, call.stride or call.kernel_size, call.padding) for size in _pair(pair)
        ]
        if len(sizes) == len(Window._fields) and all(map(ops.is_number, sizes)) and Window(*sizes).is_supported():
            if is_channels_last(fake(call.input)):
                graph.note("MaxPool2d", node)
                graph.swap(node, max_pool, input=call.input, window=tuple(sizes))
