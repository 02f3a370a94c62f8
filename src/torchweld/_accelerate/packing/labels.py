"""Whether a batch's loss may be scored from a padded position, where packing gives zeros."""

import sys
from typing import Any

import numpy as np
from torch import Tensor

from torchweld._accelerate.packing.visibility import Visibility

_IGNORED = -100


def _labels_of_running_model() -> Any:
    """The `labels` argument of a `forward` that is under way. A hook would miss it, since PEFT calls past hooks."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        takes_labels = "labels" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if code.co_name == "forward" and takes_labels and isinstance(labels := frame.f_locals.get("labels"), Tensor):
            return labels
        frame = frame.f_back
    return None


def scores_padding(visibility: Visibility) -> bool:
    """With no labels in sight it says no, and the gradient that reaches the padding is checked instead."""
    real, labels = visibility.real, None if visibility.real.all() else _labels_of_running_model()
    if labels is None:
        return False
    if tuple(labels.shape) == real.shape and not labels.is_floating_point():
        scored = labels.cpu().numpy() != _IGNORED
        # A causal model scores each label from the position before it.
        return bool((scored & ~real).any() or (visibility.is_causal and (scored[:, 1:] & ~real[:, :-1]).any()))
    # A sequence's label is scored from its last real token by a causal model, and from its first position by others.
    return not np.all(real.any(1) if visibility.is_causal else real[:, 0])
