"""Matrix products with a wider result than operands. cuBLAS writes fp32 itself, saving a pass and a rounding."""

import torch
from torch import Tensor


def _writes_fp32(operand: Tensor, dtype: torch.dtype) -> bool:
    return operand.is_cuda and dtype == torch.float32 and operand.itemsize == 2


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if left.dtype == dtype:
        return torch.mm(left, right)
    if _writes_fp32(left, dtype):
        return torch.mm(left, right, out_dtype=dtype)
    wide = torch.promote_types(left.dtype, dtype)
    return torch.mm(left.to(wide), right.to(wide)).to(dtype)


def add_product_(total: Tensor, left: Tensor, right: Tensor, beta: float = 1.0) -> None:
    """`total = beta * total + left @ right`. With a beta of 0, `total` is not read."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif _writes_fp32(left, total.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def as_matrix(tensor: Tensor) -> Tensor:
    dims = tensor.dim()
    return tensor if dims == 2 else tensor.flatten(0, -2) if dims > 2 else tensor[None]


def weight_gradient(grad_out: Tensor, input: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad_outᵀ @ input` over all leading dimensions, laid out as `weight` is."""
    grad_out, input = as_matrix(grad_out), as_matrix(input)
    if not torch.compiler.is_compiling() and weight.stride(1) > weight.stride(0):
        return product(input.t(), grad_out, dtype).t()
    return product(grad_out.t(), input, dtype)
