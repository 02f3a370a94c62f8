"""What the timed pairs are made from."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._bench.suite.optimizers import BERT_LARGE, parameters_with_gradients

Run = Callable[[], Any]
Pair = tuple[Run, Run]  # The adapter's and torchweld's. They return equal results.


class Sizes:
    """Small ones serve to check that the two sides of a pair agree."""

    def __init__(self, device: torch.device, small: bool) -> None:
        self.device, self.small, self.dtype = device, small, torch.float32 if small else torch.bfloat16

    def random(self, *shape: int) -> Tensor:
        shape = tuple(min(size, 16) for size in shape) if self.small else shape
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def image(self, batch: int, channels: int, *size: int) -> Tensor:
        """In channels-last order."""
        return self.random(batch, *size, channels).detach().movedim(-1, 1).requires_grad_()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, device=self.device)

    def lists(self) -> tuple[list[Tensor], list[Any]]:
        params = parameters_with_gradients([(3, 5), (7,)] if self.small else BERT_LARGE, self.device)
        return params, [param.grad for param in params]


def both_ways(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Run:
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def input_gradient(
    sizes: Sizes, layer: torch.nn.Module, call: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor
) -> Run:
    layer.to(sizes.device, sizes.dtype)
    return lambda: torch.autograd.grad(call(x), [x, *layer.parameters()], grad)[0]
