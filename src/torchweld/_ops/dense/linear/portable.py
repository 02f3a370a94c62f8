"""Linear layers and MLPs for tracers, TorchScript and exporters."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import activate, optional_like, warn_of_leaving_out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, main_grad: Tensor | None = None) -> Tensor:
    if main_grad is not None:
        warn_of_leaving_out("main_grad: the weight's gradient goes to weight.grad")
    return F.linear(input, weight, optional_like(bias, weight))


def mlp(
    input: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None] | None = None,
    activation: str = "relu",
    activate_last: bool = False,
    recompute: bool = False,
) -> Tensor:
    for index, weight in enumerate(weights):
        input = linear(input, weight, None if biases is None else biases[index])
        if activate_last or index < len(weights) - 1:
            input = activate(input, activation)
    return input
