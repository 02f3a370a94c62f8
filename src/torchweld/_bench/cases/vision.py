"""Batch norm, group norm, max pooling and focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._ops.conv.max_pool.api import max_pool
from torchweld._ops.conv.max_pool.reference import Window


def image(make: Maker, shape: tuple[int, ...], channels_last: bool) -> Tensor:
    if not channels_last:
        return make(*shape, mean=0.5, std=2.0)
    return make(shape[0], *shape[2:], shape[1], mean=0.5, std=2.0).detach().movedim(-1, 1).requires_grad_()


def _norm_inputs(make: Maker, *shape: int, channels_last: bool = False) -> Inputs:
    affine = {"weight": make(shape[1], mean=1.0, std=0.2), "bias": make(shape[1], std=0.5)}
    return {"input": image(make, shape, channels_last), **affine}


def _residual_inputs(make: Maker, *shape: int) -> Inputs:
    return {**_norm_inputs(make, *shape, channels_last=True), "residual": image(make, shape, True)}


def _batch_norm(input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    return functional.batch_norm(input, None, None, weight, bias, True, residual=residual, activation="relu")


def _plain_batch_norm(
    drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None
) -> Tensor:
    normed = F.batch_norm(input, None, None, weight, bias, True)
    return F.relu(normed if residual is None else normed + residual)


def _group_inputs(make: Maker, batch: int, groups: int, *shape: int) -> Inputs:
    return {**_norm_inputs(make, batch, *shape, channels_last=len(shape) == 3), "groups": groups}


def _group_norm(input: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    return functional.group_norm(input, groups, weight, bias, activation="silu")


def _plain_group_norm(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    return F.silu(F.group_norm(input, groups, weight, bias))


def _focal_inputs(make: Maker, rows: int, classes: int) -> Inputs:
    return {"inputs": make(rows, classes, mean=-1.0, std=3.0), "targets": make.integers(classes + 1, rows) - 1}


def _focal(inputs: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(inputs.dtype, torch.float32)
    return functional.sigmoid_focal_loss(inputs, targets, reduction="sum", out_dtype=wide)


def _plain_focal(drop: Drop, inputs: Tensor, targets: Tensor) -> Tensor:
    positive = targets[:, None] == torch.arange(inputs.shape[1], device=inputs.device)
    entropy = F.binary_cross_entropy_with_logits(inputs, positive.to(inputs.dtype), reduction="none")
    losses = entropy * torch.where(positive, -inputs, inputs).sigmoid().square()
    return torch.where(positive, 0.25 * losses, 0.75 * losses).sum(
        dtype=torch.promote_types(inputs.dtype, torch.float32)
    )


_MAX_POOL = Case(
    "max_pool",
    lambda make, *shape: {"input": image(make, shape, True)},
    lambda input: max_pool(input, Window(3, 3, 2, 2, 1, 1)),
    lambda drop, input: F.max_pool2d(input, 3, 2, 1),
    [(2, 16, 2, 5), (1, 131, 5, 10)],
    rowwise=True,
)
CASES = [
    Case("batch_norm-add-relu", _residual_inputs, _batch_norm, _plain_batch_norm, [(4, 32, 5, 6), (7, 131, 3, 2, 2)]),
    Case("batch_norm-relu", _norm_inputs, _batch_norm, _plain_batch_norm, [(4, 6, 4, 8), (3, 11, 301), (300, 20)]),
    # Batch, groups, channels and positions. Images are channels-last, and sequences channels-first.
    Case(
        "group_norm-silu",
        _group_inputs,
        _group_norm,
        _plain_group_norm,
        [(2, 4, 24, 4, 5), (3, 5, 15, 67)],
        True,
        20_000,
    ),
    Case("sigmoid_focal_loss", _focal_inputs, _focal, _plain_focal, [(40, 80), (101, 91)]),
    _MAX_POOL,
]
BENCHMARKS = [
    op_benchmark(
        "bn-add-relu", "batch norm, residual and ReLU, 256 x 256 x 56 x 56, channels-last",
        CASES[0], (256, 256, 56, 56), {}, bytes=20 * 256 * 256 * 56 * 56,
    ),
    op_benchmark(
        "groupnorm-silu", "group norm and SiLU, 32 x 320 x 64 x 64, channels-last, 32 groups",
        CASES[2], (32, 32, 320, 64, 64), {}, bytes=16 * 32 * 320 * 64 * 64,
    ),
    op_benchmark("focal", "summed focal loss, 1920000 x 80", CASES[3], (1_920_000, 80), {}, bytes=6 * 1_920_000 * 80),
    op_benchmark(
        "max-pool", "3 x 3 max pooling of stride 2, 256 x 64 x 112 x 112, channels-last",
        _MAX_POOL, (256, 64, 112, 112), {}, bytes=256 * 64 * (4 * 112 * 112 + 6 * 56 * 56),
    ),
]  # fmt: skip
