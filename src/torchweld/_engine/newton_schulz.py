"""Orthogonalizes a batch of matrices by the Newton-Schulz iteration `X ← (a + b R + c R²) X`, where `R = X Xᵀ`.

A wide matrix takes two steps on its small Gram matrix R alone, and only then has their product applied to it. That
product is near a² on small singular values and near 1 on large ones, so its rounding errors grow by a² on the large.
It therefore runs in fp16, which has three more bits than bf16. A third step would be less accurate than torch.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.cards import KNOWN_CARDS, card_of
from torchweld._core.products import accumulates_in_fp16, batched_product_

# A batch of this many values fills the GPU, and bounds the temporary memory.
BATCH_VALUES = 2**28
_GRAM_ASPECT = 1.5  # The two forms cost the same on a square matrix.
_LEAST_GRAM = 512  # On smaller matrices, launches take more time than products.
_LEAST_TRIANGLE = 1024  # On smaller matrices, cuBLAS's whole product is as fast.


class Iteration(NamedTuple):
    coefficients: tuple[float, float, float]
    steps: int
    eps: float


def staging_dtypes(device: torch.device, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """For arithmetic in `dtype`: that of matrices before they are normalized, which needs range, and after."""
    if dtype == torch.float64:
        return dtype, dtype
    return torch.bfloat16, torch.bfloat16 if accumulates_in_fp16(device, torch.float16) else torch.float16


def _runs(steps: int, short: int, long: int, dtype: torch.dtype) -> list[int]:
    """The steps between restarts from X. An odd step errs least between two pairs."""
    if short < _LEAST_GRAM or long < _GRAM_ASPECT * short or dtype != torch.float16:
        return [1] * steps
    pairs = [2] * (steps // 2)
    return pairs[:1] + [1] * (steps % 2) + pairs[1:]


def _normalize(out: Tensor, matrices: Tensor, eps: float) -> None:
    wide = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    out.copy_(wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=eps))


def _whole_product(left: Tensor, right: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """`left @ rightᵀ`, or with a polynomial `a + b left + c left @ rightᵀ`."""
    if polynomial is None:
        return batched_product_(left.new_empty(len(left), left.shape[1], left.shape[1]), left, right.mT)
    a, b, c = polynomial
    out = batched_product_(left.clone(), left, right.mT, beta=b, alpha=c)
    out.diagonal(dim1=1, dim2=2).add_(a)
    return out


def _takes_triangles(matrices: Tensor) -> bool:
    """The kernel needs an H100's shared memory, and its tensor copies need rows of whole 16 bytes."""
    card, sizes = card_of(matrices.device), matrices.shape[1:]
    fits = matrices.dtype == torch.float16 and min(sizes) >= _LEAST_TRIANGLE and not any(size % 8 for size in sizes)
    return fits and card.shared_memory >= KNOWN_CARDS[90].shared_memory and not card.is_rocm


def _multiplier(wide: Tensor, steps: int, coefficients: tuple[float, float, float], product: Any) -> Tensor:
    """The symmetric matrix that takes `wide` through some steps. All the factors commute."""
    gram = product(wide, wide)
    total = factor = product(gram, gram, coefficients)
    for _ in range(steps - 1):
        gram = product(product(factor, gram), factor)
        factor = product(gram, gram, coefficients)
        total = product(total, factor)
    return total


def _orthogonalize_batch(staged: Tensor, result: Tensor, iteration: Iteration) -> None:
    rows, columns = staged.shape[1:]
    normalize: Any = _normalize
    product: Any = _whole_product
    if use_kernels(staged):
        from torchweld._engine import newton_schulz_kernels as kernels

        normalize = kernels.normalize
        product = kernels.symmetric_product if _takes_triangles(result) else product
    runs = _runs(iteration.steps, min(rows, columns), max(rows, columns), result.dtype)
    # The two buffers take turns, and start so that the last product lands in `result`.
    spare = torch.empty_like(result)
    current, following = (spare, result) if len(runs) % 2 else (result, spare)
    normalize(current, staged, max(iteration.eps, torch.finfo(torch.float32).tiny))
    multiplier = functools.partial(_multiplier, coefficients=iteration.coefficients, product=product)
    for steps in runs:
        if rows > columns:
            batched_product_(following, current, multiplier(current.mT, steps).mT)
        else:
            batched_product_(following, multiplier(current, steps), current)
        current, following = following, current


def orthogonalize_(staged: Tensor, dtype: torch.dtype, iteration: Iteration) -> None:
    """Overwrites contiguous `[batch, rows, columns]` with the results, which are to be read as `dtype`."""
    if staged.numel():
        for batch in staged.split(max(BATCH_VALUES // staged[0].numel(), 1)):
            _orthogonalize_batch(batch, batch.view(dtype), iteration)
