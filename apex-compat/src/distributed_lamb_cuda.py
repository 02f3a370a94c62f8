"""The extension behind `DistributedFusedLAMB`: LAMB's two halves, between which the caller completes the norms."""

from typing import Any

import torch
from torch import Tensor

from apex import _updates
from apex._lists import TensorLists, named
from fused_adam_cuda import maybe_cast_mt
from torchweld._interop import Number


def _gain(*numbers: Any) -> Number:
    match numbers:
        case (scale,):
            return 1 / scale
        case (norm, limit):
            return _updates.clip_factor(norm, limit)
        case (scale, norm, limit):
            return (torch.as_tensor(limit / (norm / scale + 1e-6)).clamp(max=1.0) if limit > 0 else 1.0) / scale
    raise TypeError(f"multi_tensor_lamb_compute_update_term takes 12 to 14 arguments, got {11 + len(numbers)}")


def multi_tensor_lamb_compute_update_term(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_beta1: Tensor, per_tensor_beta2: Tensor,
    per_tensor_beta3: Tensor, per_tensor_bias_correction: Tensor, step: int | Tensor, per_tensor_epsilon: Tensor,
    mode: int, per_tensor_decay: Tensor, *scaling: Number,
) -> None:  # fmt: skip
    """`scaling` is the loss scale, the gradients' norm and its limit. Older forms have the first, or the other two.

    As in Apex, the first moment weighs the gradient by `1 - beta1` whatever `per_tensor_beta3` holds.
    """
    gain = _gain(*scaling)
    group = {
        "betas": (per_tensor_beta1, per_tensor_beta2), "bias_correction": per_tensor_bias_correction, "step": step,
        "eps": per_tensor_epsilon, "weight_decay": per_tensor_decay,
    }  # fmt: skip
    _updates.lamb_direction(named(tensor_lists, "grad weight exp_avg exp_avg_sq target"), group, mode, gain, noop_flag)


def multi_tensor_lamb_update_weights(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, *numbers: Any,
) -> None:  # fmt: skip
    """`numbers` are each update's place among the norms, the rate, the decays, the gradients' norm and `use_nvlamb`.

    The form of 2020 has neither the places nor the gradients' norm.
    """
    match numbers:
        case (learning_rate, per_tensor_decay, use_nvlamb):
            norms = per_tensor_param_norm, per_tensor_update_norm
        case (places, learning_rate, per_tensor_decay, _, use_nvlamb):
            norms = per_tensor_param_norm, per_tensor_update_norm[places]
        case _:
            raise TypeError(f"multi_tensor_lamb_update_weights takes 8 or 10 arguments, got {5 + len(numbers)}")
    columns = named(tensor_lists, "grad target copy")
    copies = columns.pop("copy") if any(copy.dtype == torch.uint8 for copy in columns["copy"]) else None
    _updates.lamb_descent(columns, norms, learning_rate, per_tensor_decay, use_nvlamb, noop_flag)
    if copies is not None:
        maybe_cast_mt(chunk_size, noop_flag, [columns["target"], copies])
