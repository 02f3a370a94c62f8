"""torchweld's update rules, with the step count and a factor on the gradient as numbers that a whole list shares.

With `on.copies`, a rule also writes its result to one more list, named last in its state.
"""

from typing import Any

import torch

from torchweld._interop import (
    adagrad_rule,
    advance_moments,
    apply_trusted,
    direction,
    moments,
    novograd_rule,
    rate,
    sgd_rule,
    trust_ratio,
)


def _broken(x: Any) -> Any:
    return torch.where(torch.abs(x) < float("inf"), 0.0, 1.0)


def copy(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return g * h.gain, ()


def scale(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (_broken(g),), (g * h.gain,)


def axpby(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (h.checks_x * _broken(p) + h.checks_y * _broken(g),), (h.a * p + h.b * g,)


def squares(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    g = g * h.gain
    return (g * g,), ()


def squares_and_scale(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (g * g,), (g * h.gain,)


def adam(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    m, v = moments(p, g * h.gain, state, h, on)
    p = p - rate(h.step, h, on) * direction(p, m, v, h.step, h, on)
    written: Any = (m, v)
    if on.copies:
        written = (m, v, p)
    return p, written


def adam_by_tensor(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    """`t` is as in `lamb_direction`."""
    g = g * h.gain
    m = t[0] * state[0] + (1 - t[0]) * g
    v = t[1] * state[1] + (1 - t[1]) * g * g
    if on.eps_inside_sqrt:
        root = torch.sqrt(v * t[3] + t[4])
    else:
        root = torch.sqrt(v * t[3]) + t[4]
    p = p - h.lr * (m * t[2] / root + t[5] * p)
    written: Any = (m, v)
    if on.copies:
        written = (m, v, p)
    return p, written


def reversible_adam(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    m, v = moments(p, g * h.gain, state, h, on)
    moved = p - rate(h.step, h, on) * direction(p, m, v, h.step, h, on)
    fine = _broken(g * h.gain) == 0
    return torch.where(fine, moved, p), (torch.where(fine, m, state[0]), torch.where(fine, v, state[1]))


def undo_adam(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    g, size = g * h.gain, rate(h.step, h, on)
    before = (p + size * direction(0.0, state[0], state[1], h.step, h, on)) / (1 - size * h.weight_decay)
    m, v = (state[0] - h.rest1 * g) / h.beta1, (state[1] - h.rest2 * g * g) / h.beta2
    fine = _broken(g) == 0
    v = torch.where(v > 0, v, 0.0)  # Rounding can take it just below zero.
    return torch.where(fine, before, p), (torch.where(fine, m, state[0]), torch.where(fine, v, state[1]))


def sgd(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    velocity: Any = ()
    if on.momentum:
        velocity = (torch.where(h.first_run == 1, 0.0, state[0]),)
    p, velocity = sgd_rule(p, g * h.gain, velocity, (h.first_run,), h, on)
    if on.copies:
        velocity = velocity + (p,)
    return p, velocity


def adagrad(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return adagrad_rule(p, g, state, (h.step,), h, on)


def novograd(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return novograd_rule(p, g, state, (h.step, t[0]), h, on)


def lamb_moments(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return advance_moments(p, g * h.gain, state, (h.step,), h, on)


def lamb_weights(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    p = apply_trusted(p, g, state, (h.step, t[0], t[1]), h, on)[0]
    written: Any = ()
    if on.copies:
        written = (state[0], state[1], p)
    return p, written


def lamb_direction(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    """Writes the update to the target. The weight is `state[2]`, and `t` is beta1, beta2, 1/c1, 1/c2, eps and decay."""
    g = g * h.gain
    if not on.decoupled_weight_decay:
        g = g + t[5] * state[2]
    m = t[0] * state[0] + (1 - t[0]) * g
    v = t[1] * state[1] + (1 - t[1]) * g * g
    update = m * t[2] / (torch.sqrt(v * t[3]) + t[4])
    if on.decoupled_weight_decay:
        update = update + t[5] * state[2]
    return update, (m, v)


def lamb_descent(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    """`g` is the update, and `t` is the weight's norm, the update's norm and the decay."""
    ratio = trust_ratio(t[0] * t[0], t[1] * t[1], h, on)
    p = p - h.lr * torch.where((t[2] != 0) | (h.use_nvlamb != 0), ratio, 1.0) * g
    written: Any = ()
    if on.copies:
        written = (p,)
    return p, written
