"""fp32 copies that take the place of 16-bit parameters in any optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _rules
from apex._lists import Lists


def copy_into(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    Lists({"target": destinations, "grad": sources}, {"gain": 1.0}).update(_rules.copy)


def is_narrow(param: Tensor) -> bool:
    return param.requires_grad and param.dtype in (torch.float16, torch.bfloat16)


def swap_in_master(optimizer: Any, params: list[Tensor], index: int) -> Tensor:
    """Replaces one of a group's parameters, whose state moves along and is widened."""
    param = params[index]
    master = params[index] = param.detach().to(torch.float32, copy=True).requires_grad_(param.requires_grad)
    if param in optimizer.state:
        optimizer.state[master] = {
            name: value.float() if isinstance(value, Tensor) and value.dtype == param.dtype else value
            for name, value in optimizer.state.pop(param).items()
        }
    return master


def clear_gradients(params: Sequence[Tensor], set_to_none: bool) -> None:
    for param in params:
        if param.grad is not None:
            param.grad = None if set_to_none else param.grad.detach().zero_()


def take_gradients(params: Sequence[Tensor]) -> dict[Tensor, Tensor | None]:
    """Leaves the parameters with none. A view is copied, since DDP's next backward writes to the bucket behind it."""
    grads = {param: param.grad for param in params}
    clear_gradients(params, True)
    return {param: grad.clone() if grad is not None and grad._is_view() else grad for param, grad in grads.items()}
