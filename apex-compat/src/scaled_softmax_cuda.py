"""Megatron's softmax with no mask. All four softmax modules share this backward."""

import torch
from torch import Tensor

from torchweld._interop import check_operand, softmax_backward, upcast, use_kernels
from torchweld.functional import masked_softmax


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return masked_softmax(input.detach(), None, float(scale_factor))


@torch.no_grad()
def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    check_operand("output_grads", output_grads, softmax_results.shape, softmax_results)
    if use_kernels(softmax_results):
        return softmax_backward(output_grads, softmax_results, None, float(scale_factor), 0.0)
    grad, out = upcast(output_grads), upcast(softmax_results)
    return (float(scale_factor) * out * (grad - (grad * out).sum(-1, keepdim=True))).to(softmax_results.dtype)
