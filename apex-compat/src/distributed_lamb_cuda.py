"""The extension behind `DistributedFusedLAMB`: LAMB's two halves, between which the caller completes the norms."""

import torch
from torch import Tensor

from apex import _updates
from apex._lists import TensorLists, named
from fused_adam_cuda import maybe_cast_mt
from torchweld.optim._engine.settings import Number


def multi_tensor_lamb_compute_update_term(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_beta1: Tensor, per_tensor_beta2: Tensor,
    per_tensor_beta3: Tensor, per_tensor_bias_correction: Tensor, step: int | Tensor, per_tensor_epsilon: Tensor,
    mode: int, per_tensor_decay: Tensor, global_scale: Number, global_grad_norm: Number = 0.0,
    max_grad_norm: float = 0.0,
) -> None:  # fmt: skip
    """As in Apex, the first moment weighs the gradient by `1 - beta1` whatever `per_tensor_beta3` holds."""
    gain = 1 / global_scale
    if max_grad_norm > 0:
        gain = gain * torch.as_tensor(max_grad_norm / (global_grad_norm * gain + 1e-6)).clamp(max=1.0)
    group = {
        "betas": (per_tensor_beta1, per_tensor_beta2), "bias_correction": per_tensor_bias_correction, "step": step,
        "eps": per_tensor_epsilon, "weight_decay": per_tensor_decay,
    }  # fmt: skip
    _updates.lamb_direction(named(tensor_lists, "grad weight exp_avg exp_avg_sq target"), group, mode, gain, noop_flag)


def multi_tensor_lamb_update_weights(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, update_norm_offset: Tensor, learning_rate: Number, per_tensor_decay: Tensor,
    global_grad_norm: Tensor, use_nvlamb: bool,
) -> None:  # fmt: skip
    columns = named(tensor_lists, "grad target copy")
    copies = columns.pop("copy") if any(copy.dtype == torch.uint8 for copy in columns["copy"]) else None
    norms = per_tensor_param_norm, per_tensor_update_norm[update_norm_offset]
    _updates.lamb_descent(columns, norms, learning_rate, per_tensor_decay, use_nvlamb, noop_flag)
    if copies is not None:
        maybe_cast_mt(chunk_size, noop_flag, [columns["target"], copies])
