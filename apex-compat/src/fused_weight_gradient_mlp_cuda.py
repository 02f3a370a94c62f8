"""Adds a linear layer's weight gradient to a buffer, inside the matrix product."""

import torch
from torch import Tensor

from torchweld._interop import add_product_, as_matrix, check_operand


@torch.no_grad()
def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    input, d_output = as_matrix(input), as_matrix(d_output)
    check_operand("d_output", d_output, (len(input), d_output.shape[1]), input)
    check_operand("d_weight", d_weight, (d_output.shape[1], input.shape[1]), input)
    add_product_(d_weight, d_output.t(), input.to(d_output.dtype))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
