"""Casting models, and moving values between a model and its fp32 masters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from apex._masters import copy_into
from apex.amp._models import cast_floats, is_affine_batch_norm
from apex.amp._models import cast_own_tensors as convert_module
from torchweld.optim import clip_grad_norm_, multi_tensor

clip_grad_norm = clip_grad_norm_


class tofp16(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def BN_convert_float(module: nn.Module) -> nn.Module:
    for norm in filter(is_affine_batch_norm, module.modules()):
        norm.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Casts all but the affine batch norms."""
    for module in network.modules():
        if not is_affine_batch_norm(module):
            convert_module(module, dtype)
    return network


class FP16Model(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*cast_floats(inputs, torch.float16))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[nn.Parameter], list[Tensor]]:
    """The trainable parameters and their fp32 masters; with `flat_master`, one vector of them all."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [param.detach().to(torch.float32, copy=True).requires_grad_() for param in params]
    master = nn.Parameter(multi_tensor.flatten(params, dtype=torch.float32))
    master.grad = torch.zeros_like(master)
    return params, [master]


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in model_params]
        master_params[0].grad = multi_tensor.flatten(grads, dtype=torch.float32)
        return
    sources, destinations = [], []
    for param, master in zip(model_params, master_params, strict=True):
        if param.grad is None:
            master.grad = None
            continue
        master.grad = torch.empty_like(master) if master.grad is None else master.grad
        sources.append(param.grad)
        destinations.append(master.grad)
    copy_into(destinations, sources)


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    masters = multi_tensor.unflatten(master_params[0].detach(), model_params) if flat_master else master_params
    copy_into(model_params, masters)


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]
