"""`accelerate`, its report and its undoing."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchweld._accelerate import (
    attention,
    blocks,
    channel_norms,
    loss,
    norm_blocks,
    norms,
    pooling,
    probe,
    torch_layers,
)
from torchweld._accelerate.report import AccelerationReport
from torchweld._accelerate.swap import Fusion, Unfit, fusion_of, own_class, swap, unswap

_SKIPPED = "_torchweld_skipped"
_Model = TypeVar("_Model", bound=Module)
_Rule = Callable[[Module], Fusion | None]
_RULES: tuple[_Rule, ...] = (
    channel_norms.match,
    norms.match,
    pooling.match,
    torch_layers.match,
    norm_blocks.match,
    blocks.match,
    attention.match,
)


def _check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _verdict(module: Module, rules: tuple[_Rule, ...]) -> Fusion | str | None:
    """A checked fusion, the reason why there is none, or None for a module of no known kind."""
    try:
        fusion = next(filter(None, (rule(module) for rule in rules)), None)
        if fusion is not None:
            fusion.check(module)
    except Unfit as reason:
        return str(reason)
    return fusion


def _convert(module: Module, verdict: Fusion | str | None) -> None:
    if isinstance(verdict, Fusion) and "forward" in vars(module):
        verdict = "something else has replaced its forward"
    vars(module).pop(_SKIPPED, None)
    if isinstance(verdict, Fusion):
        swap(module, verdict)
    elif verdict is not None:
        vars(module)[_SKIPPED] = verdict


def accelerate(model: _Model, *, fuse_loss: bool = False) -> _Model:
    """Converts the model's norms, feed-forward blocks and attention to fused ops, in place, and returns it.

    Parameters, submodules and `state_dict` keys stay as they are. Each kind of swap is first checked against the module
    that it replaces. `acceleration_report` says what was done, and `decelerate` undoes it.

    Args:
        fuse_loss: For a Hugging Face language model that is given `labels` in training, never hold all the logits.
            The output's `logits` is then None.
    """
    _check_model(model)
    verdicts: dict[Any, Fusion | str | None] = {}
    projections: set[Module] = set()
    with probe.probing():
        for module in model.modules():
            ours = own_class(module).__module__.startswith("torchweld.")
            if fusion_of(module) is None and not ours and not isinstance(module, torch.jit.ScriptModule):
                rules = (lambda _: attention.ProjectionFusion(),) if module in projections else _RULES
                key = probe.fingerprint(module), module in projections
                verdict = verdicts[key] = verdicts[key] if key in verdicts else _verdict(module, rules)
                _convert(module, verdict)
            if isinstance(fusion_of(module), attention.AttentionFusion):
                projections.update(attention.projections(module))
    if fuse_loss:
        loss.attach(model)
    return model


def acceleration_report(model: Module) -> AccelerationReport:
    """What `accelerate` fused in this model, and what it skipped and why."""
    _check_model(model)
    modules, losses = dict(model.named_modules()), loss.status(model)
    return AccelerationReport(
        {name: fusion.kind for name, module in modules.items() if (fusion := fusion_of(module))}
        | {name: loss.KIND for name, reason in losses.items() if reason is None},
        {name: vars(module)[_SKIPPED] for name, module in modules.items() if _SKIPPED in vars(module)}
        | {name: reason for name, reason in losses.items() if reason is not None},
    )


def decelerate(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model."""
    _check_model(model)
    loss.detach(model)
    for module in model.modules():
        unswap(module)
        vars(module).pop(_SKIPPED, None)
    return model
