"""Tries an experts module's own code on a small stand-in, to see whether it computes what the marks stand for."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.experts.marks import own_gate, projection, projection_names
from torchweld._accelerate.unit import restore

_TOKENS, _CHOICES, _WIDTH = 12, 2, 8
_SCALES = 0.5, 40.0  # The second reaches any clamp.


def _bare_copy(module: Module) -> Any:
    """It shares the module's plain attributes, but has no hooks, is not converted, and is in training mode."""
    twin = object.__new__(type(module))
    Module.__init__(twin)  # type: ignore[arg-type]
    vars(twin).update(vars(module) | vars(twin), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
    restore(twin)
    twin._modules.update({name: _bare_copy(child) for name, child in module.named_children()})
    return twin


def _stand_in(module: Any, random: Callable[..., Tensor]) -> Any:
    """As many experts, of the same inner width, on rows so narrow that they take little memory."""
    twin, (first, second) = _bare_copy(module), projection_names(module)
    rows, inner = projection(module, first)[0].shape[1], projection(module, second)[0].shape[2]
    for name, shape, std in ((first, (rows, _WIDTH), 1.0), (second, (_WIDTH, inner), inner**-0.5)):
        twin._parameters[name] = random(module.num_experts, *shape[:: -1 if module.is_transposed else 1], std=std)
        if module.has_bias:
            twin._parameters[f"{name}_bias"] = random(module.num_experts, shape[0])
    return twin


def _as_marked(twin: Any, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str) -> Tensor:
        weight, bias = projection(twin, name)
        return (weight[experts.flatten()] @ rows[:, :, None])[:, :, 0] + (
            0 if bias is None else bias[experts.flatten()]
        )

    first, second = projection_names(twin)
    rows = project(own_gate(twin, project(input.repeat_interleave(_CHOICES, 0), first)), second)
    return (rows.view(_TOKENS, _CHOICES, _WIDTH) * weights[:, :, None]).sum(1)


def _agrees(module: Any, forward: Callable[..., Tensor], implementation: str, scale: float) -> bool:
    generator, leaves = torch.Generator().manual_seed(0), []

    def random(*shape: int, std: float = 1.0) -> Tensor:
        leaves.append(torch.empty(shape, dtype=torch.float32).normal_(0, std, generator=generator).requires_grad_())
        return leaves[-1]

    twin = _stand_in(module, random)
    twin.config = types.SimpleNamespace(**vars(module.config) | {"_experts_implementation": implementation})
    input, weights = random(_TOKENS, _WIDTH, std=scale), random(_TOKENS, _CHOICES)
    upstream = torch.linspace(-1, 2, _WIDTH, dtype=torch.float32)
    # Every token takes the last expert, so that a limit on an expert's tokens would show.
    experts = torch.tensor([[token % 3 % module.num_experts, module.num_experts - 1] for token in range(_TOKENS)])
    results = []
    for run in (forward, _as_marked):
        out = run(twin, input, experts, weights)
        results.append([out, *torch.autograd.grad((out * upstream).sum(), leaves)])
    pairs = zip(*results, strict=True)
    return all(own.shape == ours.shape and torch.dist(own, ours) <= 1e-4 * ours.norm() for own, ours in pairs)


def agrees(module: Module, forward: Callable[..., Tensor], implementation: str) -> bool:
    """Whether `forward` gives the marks' result and gradients under this implementation of transformers'."""
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            return all(_agrees(module, forward, implementation, scale) for scale in _SCALES)
    except Exception:  # It needs more than the stand-in has, so it is not plain experts.
        return False
