"""One call of a body, and the moves of its tensors into and out of a graph's memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.body import Body
from torchweld._accelerate.packing.tokens import Pack, Tokens, Unpack


def _compact(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, to which nothing can be written."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def allocate_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """For two tensors of one shape and the same strides."""
    _compact(target).copy_(_compact(source))
    return target


class Job:
    """With `tokens`, the first input and the results are padded outside the body and packed inside it.

    Attributes:
        shapes: All that a graph of the body depends on, besides the addresses of the weights.
    """

    __slots__ = "body", "first", "inputs", "shapes", "tokens"

    def __init__(self, body: Body, inputs: Sequence[Any], tokens: Tokens | None) -> None:
        self.body, self.inputs, self.tokens = body, inputs, tokens
        self.first = inputs[body.arguments[0]]
        sizes = [(inputs[place].shape, inputs[place].stride()) for place in body.arguments]
        if tokens is not None:
            sizes[0] = (tokens.count, self.first.shape[-1]), ()
        self.shapes = *sizes, *(inputs[place] for place in body.numbers)

    def addresses(self) -> list[int]:
        inputs = self.inputs
        return [inputs[place].data_ptr() for place in self.body.weights]

    def flops(self) -> float:
        """Roughly, of its linear layers' products both ways. A token is taken to reach one in 16 of stacked experts."""
        weights = (self.inputs[place] for place in self.body.weights)
        values = sum(weight.numel() / {2: 1, 3: 16}.get(weight.dim(), math.inf) for weight in weights)
        return 6 * values * math.prod(self.shapes[0][0][:-1])

    def run(self) -> Sequence[Tensor]:
        """Uncaptured."""
        if self.tokens is None:
            return self.body.run(*self.inputs)
        packed = self.body.run(Pack.apply(self.first, self.tokens), *self.inputs[1:])
        return [Unpack.apply(rows, self.tokens) for rows in packed]

    def allocate(self, place: int) -> Tensor:
        """Memory for the argument at this place, as the body takes it."""
        if self.tokens is not None and place == 0:
            return self.first.new_empty(self.shapes[0][0])
        return allocate_like(self.inputs[place])

    @torch.no_grad()
    def load(self, place: int, target: Tensor) -> Tensor:
        if self.tokens is not None and place == 0:
            return self.tokens.pack(self.first, target)
        return copy_into(target, self.inputs[place])


def copied_result(result: Tensor, tokens: Tokens | None) -> Tensor:
    return copy_into(allocate_like(result), result) if tokens is None else tokens.unpack(result)


def load_gradient(target: Tensor, grad: Tensor | None, tokens: Tokens | None, lent: Tensor | None) -> None:
    """The sum of the user's gradient and the one that the next layer lent, which may lie in `target` itself."""
    if grad is None:
        target.zero_() if lent is None else target.copy_(lent)
    elif lent is not None:
        target.copy_(lent + (grad if tokens is None else tokens.pack_gradient(grad)))
    elif tokens is None:
        target.copy_(grad)
    else:
        tokens.pack_gradient(grad, target)


def copies_of(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Torch has no clone of many tensors. This allocates them in one call, and fills them in one launch."""
    return torch._foreach_mul(tensors, 1.0) if tensors else ()
