"""Tells `GradScaler`, and the trainers around it, whether an optimizer's step unscales the gradients itself."""

import sys
from typing import Any

import torch

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


class UnscalesInStep:
    """The value of `_step_supports_amp_scaling`, which two trainers read as "cannot do otherwise".

    Our steps also take gradients that `GradScaler.unscale_` has unscaled, so those two are told no:

    - Lightning refuses to clip if it hears yes. After a no it unscales and clips, and the scaler, which asks for
      itself, still leaves the skipping to the step. There is no host sync.
    - Accelerate wraps `step`, and reports an overflow only if the scaler never called it. That takes a host sync.
    """

    def __get__(self, optimizer: Any, owner: type | None = None) -> bool:
        if optimizer is None:
            return True
        if not optimizer._takes_scale:
            return False
        asked_by_lightning = _package(sys._getframe(1).f_globals.get("__name__")) in _LIGHTNING
        wrapped_by_accelerate = _package(getattr(vars(optimizer).get("step"), "__module__", None)) == "accelerate"
        if not asked_by_lightning and not wrapped_by_accelerate:
            return True
        # `unscale_` refuses fp16 gradients, and finds none where backward has taken them.
        params = (param for group in optimizer.param_groups for param in group["params"])
        return optimizer._in_backward or any(param.dtype == torch.float16 for param in params)
