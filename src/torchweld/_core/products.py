"""The one seam through which the kernels' side issues dense matrix products. References multiply in plain torch.

Where the result is wider than the operands, cuBLAS writes fp32 itself, which saves a pass and a rounding.
Under a dispatch mode, each product is a plain `mm` or `addmm`, since FlopCounterMode misses or rejects the other forms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.cards import card_of
from torchweld._core.precision import cast
from torchweld._core.versions import constant_under_compile, under_dispatch_mode


@constant_under_compile
def accumulates_in_fp16(device: torch.device, dtype: torch.dtype) -> bool:
    """The user has asked for fp16's speed, and torch then writes only fp16."""
    return dtype == torch.float16 and device.type == "cuda" and torch.backends.cuda.matmul.allow_fp16_accumulation


@constant_under_compile
def _takes_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Torch's own rule for a product of 16-bit operands with an fp32 result."""
    if device.type != "cuda" or (card := card_of(device)).is_rocm:
        return False
    return card.has_bf16 if dtype == torch.bfloat16 else not accumulates_in_fp16(device, dtype)


def _writes_fp32(operand: Tensor, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and operand.itemsize == 2 and _takes_out_dtype(operand.device, operand.dtype)


def linear_product(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`input @ weightᵀ + bias` for operands of one dtype, with the bias and the ReLU in cuBLAS's epilogue."""
    if not relu:
        return F.linear(input, weight, bias)
    if bias is not None and input.is_cuda and not under_dispatch_mode():
        return torch._addmm_activation(bias, as_matrix(input), weight.t()).view(*input.shape[:-1], len(weight))
    # Not in place: torch.compile 2.11 gives no gradient to an output that is also an intermediate.
    return F.linear(input, weight, bias).relu()


def product_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False) -> None:
    """`out = left @ right + bias` for matrices of one dtype. Only a product with a bias takes a ReLU."""
    if bias is None:
        torch.mm(left, right, out=out)
    elif relu and under_dispatch_mode():
        torch.addmm(bias, left, right, out=out).relu_()
    else:
        (torch._addmm_activation if relu else torch.addmm)(bias, left, right, out=out)


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if left.dtype == dtype:
        return torch.mm(left, right)
    if _writes_fp32(left, dtype):
        return torch.mm(left, right, out_dtype=dtype)
    if accumulates_in_fp16(left.device, left.dtype):
        return torch.mm(left, right).to(dtype)
    wide = torch.promote_types(left.dtype, dtype)
    return torch.mm(left.to(wide), right.to(wide)).to(dtype)


def add_product_(total: Tensor, left: Tensor, right: Tensor, beta: float = 1.0) -> None:
    """`total = beta * total + left @ right`. With a beta of 0, `total` is not read."""
    if under_dispatch_mode() or (left.dtype != total.dtype and accumulates_in_fp16(left.device, left.dtype)):
        term = product(left, right, total.dtype)
        total.copy_(term if beta == 0 else term.add_(total, alpha=beta))
    elif left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif _writes_fp32(left, total.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)


def batched_product_(out: Tensor, left: Tensor, right: Tensor, beta: float = 0.0, alpha: float = 1.0) -> Tensor:
    """`out = beta * out + alpha * left @ right` for batches of matrices. With a beta of 0, `out` is not read."""
    if out.is_cpu and out.itemsize == 2:  # Few CPUs multiply 16-bit numbers at any speed.
        return out.copy_(batched_product_(out.float(), left.float(), right.float(), beta, alpha))
    return torch.baddbmm(out, left, right, beta=beta, alpha=alpha, out=out)


def as_matrix(tensor: Tensor) -> Tensor:
    dims = tensor.dim()
    return tensor if dims == 2 else tensor.flatten(0, -2) if dims > 2 else tensor[None]


def input_gradient(grad_out: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad_out @ weight`, for any leading dimensions."""
    if grad_out.dtype == dtype:
        return torch.matmul(grad_out, weight)
    return product(as_matrix(grad_out), weight, dtype).view(*grad_out.shape[:-1], weight.shape[1])


def weight_gradient(grad_out: Tensor, input: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad_outᵀ @ input` over all leading dimensions, laid out as `weight` is."""
    grad_out, input = as_matrix(grad_out), as_matrix(input)
    if not torch.compiler.is_compiling() and weight.stride(1) > weight.stride(0):
        return product(input.t(), grad_out, dtype).t()
    return product(grad_out.t(), input, dtype)


def scaled_product(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """`(left * left_scale) @ (right * right_scale)ᵀ + bias`, for contiguous FP8 matrices.

    Both scales are single numbers, or as in forward, vectors with one for each row. Only forward takes the tensor
    cores' faster and less exact sums. Where there are no FP8 products, the same values are multiplied in fp32.
    """
    by_rows = left_scale.dim() == 1
    if by_rows:
        left_scale, right_scale = left_scale[:, None], right_scale[None]
    if not left.is_cuda or not card_of(left.device).has_fp8 or left.numel() == 0 or right.numel() == 0:
        with torch.autocast(left.device.type, enabled=False):
            out = torch.mm(left.float(), right.float().t()) * left_scale * right_scale
        return (out if bias is None else out + bias).to(dtype)
    written = torch.bfloat16 if by_rows and dtype == torch.float32 else dtype  # Not every cuBLAS has the wider form.
    out = torch._scaled_mm(
        left, right.t(), left_scale, right_scale, cast(bias, written), out_dtype=written, use_fast_accum=by_rows
    )
    return cast(out, dtype)
