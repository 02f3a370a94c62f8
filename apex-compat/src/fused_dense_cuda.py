"""The extension behind `apex.fused_dense`. GELU is the tanh form, as in cuBLAS's epilogue."""

import torch
from torch import Tensor

from apex._dense import through_activation, through_product
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from torchweld.functional import bias_activation, linear

__all__ = [
    "linear_bias_backward",
    "linear_bias_forward",
    "linear_gelu_linear_backward",
    "linear_gelu_linear_forward",
    "wgrad_gemm_accum_fp16",
    "wgrad_gemm_accum_fp32",
]


@torch.no_grad()
def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(input, weight, bias)


@torch.no_grad()
def linear_bias_backward(input: Tensor, weight: Tensor, d_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return *through_product(d_output, input, weight), through_activation(d_output, d_output, "identity", True)[1]


@torch.no_grad()
def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gelu_in = linear(input, weight1, bias1)
    gelu_out = bias_activation(gelu_in, None, "gelu_tanh")
    return gelu_out, linear(gelu_out, weight2, bias2), gelu_in


@torch.no_grad()
def linear_gelu_linear_backward(
    input: Tensor, gelu_in: Tensor, gelu_out: Tensor, weight1: Tensor, weight2: Tensor, d_output: Tensor
) -> tuple[Tensor, ...]:
    grad, grad_weight2, grad_bias2 = linear_bias_backward(gelu_out, weight2, d_output)
    grad, grad_bias1 = through_activation(grad, gelu_in, "gelu_tanh", True)
    return *through_product(grad, input, weight1), grad_bias1, grad_weight2, grad_bias2
