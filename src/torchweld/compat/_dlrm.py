"""The functions of NVIDIA's DLRM extensions, on torchweld's kernels."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import use_dot_kernels
from torchweld._core.checks import check_integers, check_operand, require
from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rows import update_rows
from torchweld._engine.rule import NO_FLAGS
from torchweld._ops.embedding.interaction import reference
from torchweld._ops.embedding.interaction.api import dot_interaction
from torchweld._ops.embedding.interaction.autograd import interaction_backward
from torchweld._ops.embedding.lookup.api import check_lookup, embedding, look_up
from torchweld._ops.embedding.lookup.autograd import sparse_gradient
from torchweld._ops.embedding.lookup.layout import layout_from_starts
from torchweld._ops.embedding.lookup.reference import Options
from torchweld.optim._sparse import sparse_sgd


def _check_tables(weight: Tensor, indices: Tensor, offsets: Tensor) -> None:
    check_lookup(indices, weight, None, "sum")
    if indices.dim() != 2:
        raise ValueError(f"indices must be [batch, tables], got shape {tuple(indices.shape)}")
    check_integers("offsets", offsets, (indices.shape[1] + 1,), weight.device)


@torch.no_grad()
def _fused_forward(embedding: Tensor, indices: Tensor, offsets: Tensor, amp_train: bool) -> Tensor:
    _check_tables(embedding, indices, offsets)
    options = Options(indices.numel(), "sum", -1, False, torch.float16 if amp_train else embedding.dtype)
    out = look_up(embedding.detach(), indices, None, layout_from_starts(offsets), None, options, False)
    return out.view(*indices.shape, embedding.shape[1])


def _fused_backward(embedding: Tensor, indices: Tensor, offsets: Tensor, upstreamGrad: Tensor) -> Tensor:
    _check_tables(embedding, indices, offsets)
    gradient = _gradient(upstreamGrad, indices + offsets[:-1], len(embedding))
    return sparse_gradient(gradient, embedding.shape, embedding.dtype, 0, False)


def _gradient(grad: Tensor, indices: Tensor, rows: int) -> RowGradient:
    values, ids = grad.detach().reshape(-1, grad.shape[-1]), indices.flatten()
    check_integers("indices", ids, (len(values),), grad.device)
    inside = (ids >= 0) & (ids < rows)
    require(inside, "an id is outside its table", IndexError)
    return RowGradient(ids.where(inside, -1), values)


def _gather_forward(weight: Tensor, indices: Tensor) -> Tensor:
    return embedding(indices[:, None] if indices.dim() == 1 else indices, weight.detach())


def _gather_backward(grad: Tensor, indices: Tensor, num_features: int) -> Tensor:
    shape = torch.Size((num_features, grad.shape[-1]))
    return sparse_gradient(_gradient(grad, indices, num_features), shape, grad.dtype, 0, False)


def _gather_backward_with_sgd(grad: Tensor, indices: Tensor, lr: float, weight: Tensor) -> None:
    check_operand("weight", weight, (len(weight), grad.shape[-1]), grad)
    update = RowUpdate(
        sparse_sgd, NO_FLAGS, weight.detach(), numbers=torch.full((1,), lr, device=weight.device), names=("lr",)
    )
    update_rows(_gradient(grad, indices, len(weight)), update)


def _interact_forward(input: Tensor, bottom_mlp_output: Tensor) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return dot_interaction(input.detach())


def _interact_backward(input: Tensor, upstreamGrad: Tensor) -> tuple[Tensor, Tensor]:
    """The copied columns' gradient goes to the bottom MLP's output, and not to the input's first vector."""
    batch, count, width = input.shape
    check_operand("upstreamGrad", upstreamGrad, (batch, reference.output_width(count, width, False)), input)
    input, grad = input.detach(), upstreamGrad.detach().to(input.dtype)
    if use_dot_kernels(input, "the dot interaction"):
        return interaction_backward(grad, input, None, False, False)[0], grad[:, :width].clone()
    products = torch.nn.functional.pad(grad[:, width:], (width, 0))
    with torch.enable_grad():
        out = reference.dot_interaction(input.requires_grad_(), None, False)
    return torch.autograd.grad(out, input, products)[0], grad[:, :width].clone()


_INTERACTION: dict[str, Callable[..., Any]] = {
    "dotBasedInteractFwd": _interact_forward,
    "dotBasedInteractBwd": _interact_backward,
}
_MODULES: dict[str, dict[str, Callable[..., Any]]] = {
    "fused_embedding": {"gather_gpu_fused_fwd": _fused_forward, "gather_gpu_fused_bwd": _fused_backward},
    "sparse_gather": {
        "gather_gpu_fwd": _gather_forward,
        "gather_gpu_bwd": _gather_backward,
        "gather_gpu_bwd_fuse_sgd": _gather_backward_with_sgd,
    },
    "interaction_volta": _INTERACTION,
    "interaction_ampere": _INTERACTION,
}


def install() -> None:
    """Provides `dlrm.cuda_ext`'s compiled modules. Call it before importing NVIDIA's `dlrm` package."""
    for name, functions in _MODULES.items():
        module = types.ModuleType(f"dlrm.cuda_ext.{name}", __doc__)
        vars(module).update(functions)
        sys.modules[module.__name__] = module
