"""Cases of the concrete gate."""

import functools

from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import upcast
from torchweld._core.random import draw_seed
from torchweld._ops.blocksparse.concrete import api
from torchweld._ops.blocksparse.small_float.reference import uniform

_SHAPES = [(5, 64), (7, 301)]


def _inputs(make: Maker, *shape: int) -> Inputs:
    return {"log_alpha": make(*shape, std=2.0)}


def _plain_without_noise(drop: Drop, log_alpha: Tensor) -> Tensor:
    return (log_alpha.sigmoid() * 1.2 - 0.1).clamp(0, 1)


def _plain(drop: Drop, log_alpha: Tensor) -> Tensor:
    chance = uniform(draw_seed(log_alpha.device), upcast(log_alpha))
    noise = chance.log() - (1 - chance).log()
    return _plain_without_noise(drop, (log_alpha + noise.to(log_alpha.dtype)) / (2 / 3))


_without_noise = functools.partial(api.concrete_gate, training=False)
CASES = [
    Case("concrete_gate", _inputs, api.concrete_gate, _plain, _SHAPES),
    Case("concrete_gate-no-noise", _inputs, _without_noise, _plain_without_noise, _SHAPES),
]
