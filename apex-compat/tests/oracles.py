"""Apex's update rules in float64, one tensor at a time, and ways to compare with them."""

import io
import math

import torch
from support import DEVICE, randn

SHAPES = [(3, 5), (7,)]


def tensors(dtype=torch.float32, positive=False):
    return [randn(*shape, dtype=dtype).abs() if positive else randn(*shape, dtype=dtype) for shape in SHAPES]


def wide(values):
    return [value.detach().double().clone() for value in values]


def flag(value=0):
    return torch.full((1,), value, dtype=torch.int32, device=DEVICE)


def scalar(value, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def adam_direction(p, g, m, v, step, betas, eps, decay, decoupled=True, corrects=True, averages=True):
    g = g if decoupled else g + decay * p
    m.copy_(betas[0] * m + (1 - betas[0] if averages else 1) * g)
    v.copy_(betas[1] * v + (1 - betas[1]) * g * g)
    first, second = (1 - beta**step if corrects else 1 for beta in betas)
    return m / first / ((v / second).sqrt() + eps) + (decay * p if decoupled else 0)


def adam(p, g, m, v, step, lr, *options, **named):
    p -= lr * adam_direction(p, g, m, v, step, *options, **named)


def lamb(p, g, m, v, step, lr, betas, eps, decay, nvlamb=False, **named):
    update = adam_direction(p, g, m, v, step, betas, eps, decay, **named)
    p -= lr * (p.norm() / update.norm() if nvlamb or decay else 1) * update


def early_adam(p, g, m, v, step, lr, betas, eps, decay, inside=False):
    m.copy_(betas[0] * m + (1 - betas[0]) * g)
    v.copy_(betas[1] * v + (1 - betas[1]) * g * g)
    update = m / ((v + eps).sqrt() if inside else v.sqrt() + eps) + decay * p
    p -= lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step) * update


def novograd(p, g, m, norm, step, lr, betas, eps, decay, inside=False, largest=False):
    """Returns the new running norm."""
    (beta1, beta2), first = betas, 1 - betas[0] ** step
    if largest:
        norm = beta2 * norm + (1 - beta2) * g.abs().max()
    else:
        norm = (beta2 * norm**2 + (1 - beta2) * g.norm() ** 2).sqrt()
    divisor = norm / math.sqrt(1 - beta2**step) + eps
    m.copy_(beta1 * m + (1 - beta1) * (g / divisor + decay * p if inside else g))
    p -= lr * (m / first if inside else m / (first * divisor) + decay * p)
    return norm


def global_norm(grads):
    return torch.cat([grad.double().flatten() for grad in grads]).norm()
