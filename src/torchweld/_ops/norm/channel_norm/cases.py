"""Cases of batch norm and group norm."""

import functools

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.norm.channel_norm import api


def _norm_inputs(make: Maker, *shape: int, channels_last: bool = False) -> Inputs:
    affine = {"weight": make(shape[1], mean=1.0, std=0.2), "bias": make(shape[1], std=0.5)}
    return {"input": make.image(shape, channels_last), **affine}


def _residual_inputs(make: Maker, *shape: int) -> Inputs:
    return {**_norm_inputs(make, *shape, channels_last=True), "residual": make.image(shape, True)}


def _batch_norm(input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    return api.batch_norm(input, None, None, weight, bias, True, residual=residual, activation="relu")


def _plain_batch_norm(
    drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None
) -> Tensor:
    normed = F.batch_norm(input, None, None, weight, bias, True)
    return F.relu(normed if residual is None else normed + residual)


def _group_inputs(make: Maker, batch: int, groups: int, *shape: int) -> Inputs:
    return {**_norm_inputs(make, batch, *shape, channels_last=len(shape) == 3), "groups": groups}


def _group_norm(input: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    return api.group_norm(input, groups, weight, bias, activation="silu")


def _plain_group_norm(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    return F.silu(F.group_norm(input, groups, weight, bias))


def _plain_affine(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    by_channel = -1, *[1] * (input.dim() - 2)
    return F.silu(input * weight.view(by_channel) + bias.view(by_channel))


_affine = functools.partial(api.channel_affine, activation="silu")
CASES = [
    Case("channel_affine-silu", _norm_inputs, _affine, _plain_affine, [(4, 6, 4, 8), (3, 11, 301)]),
    Case("batch_norm-add-relu", _residual_inputs, _batch_norm, _plain_batch_norm, [(4, 32, 5, 6), (7, 131, 3, 2, 2)]),
    Case("batch_norm-relu", _norm_inputs, _batch_norm, _plain_batch_norm, [(4, 6, 4, 8), (3, 11, 301), (300, 20)]),
    # Batch, groups, channels and positions. Images are channels-last, and sequences channels-first.
    Case(
        "group_norm-silu",
        _group_inputs,
        _group_norm,
        _plain_group_norm,
        [(2, 4, 24, 4, 5), (3, 5, 15, 67)],
        many_rows=20_000,
    ),
]
