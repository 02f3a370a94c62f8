"""Parameters, gradients and optimizers for the optimizer tests."""

import functools
import io

import pytest
import torch
from support import DEVICE

from torchweld import optim

# A whole chunk and a ragged one, a batch of matrices, a vector and a scalar.
SHAPES = [(50, 100), (2, 3, 5), (7,), ()]
# For tests of state, which take many steps. The interpreter takes one chunk at a time.
FEW_SHAPES = SHAPES if DEVICE.type == "cuda" else SHAPES[1::2]

OPTIMIZERS = {
    "Adam": functools.partial(optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "LAMB": functools.partial(optim.LAMB, lr=0.01),
    "SGD": functools.partial(optim.SGD, lr=0.01, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.01, lr_decay=0.1),
    "NovoGrad": functools.partial(optim.NovoGrad, lr=0.01, weight_decay=0.1),
    "Adafactor": functools.partial(optim.Adafactor, lr=0.01),
    "LARC": lambda params, max_grad_norm=None, **options: optim.LARC(
        optim.SGD(params, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, **options}), max_grad_norm=max_grad_norm
    ),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def parameters(shapes=SHAPES, dtype=torch.float32, device=DEVICE):
    generator = torch.Generator().manual_seed(1)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def copies(params, dtype=None):
    return [torch.nn.Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def give_gradients(params, seed, scale=1.0):
    """The values fit in every 16-bit dtype, so twins in different dtypes get equal gradients."""
    generator = torch.Generator().manual_seed(100 + seed)
    for param in params:
        values = torch.randn(param.shape, generator=generator).bfloat16().half().float() * scale
        param.grad = torch.empty_like(param).copy_(values)


def train(optimizer, steps, first=0, scale=1.0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in range(first, first + steps):
        give_gradients(params, seed, scale)
        optimizer.step()
    return params


def snapshot(optimizer):
    """Copies of the weights and of all the state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [
        [param.detach().clone(), {k: v.clone() for k, v in optimizer.state.get(param, {}).items()}] for param in params
    ]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def assert_follows(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(
        [a.double() for a in actual], [e.double() for e in expected], rtol=tolerance, atol=tolerance
    )
