"""Benchmarks of a mixture's experts, and their peers."""

import dataclasses

import torch
from torch import Tensor

from torchweld._bench.benchmark import Benchmark, installed, op_benchmark
from torchweld._bench.cases import CASES
from torchweld._core.case import Drop, Inputs, Maker

_TOKENS, _WIDTH, _INNER, _EXPERTS, _TOP_K = _SHAPE = 8192, 2048, 768, 128, 8
_CASE = CASES["routed_mlp"]


def _transformers(
    drop: Drop, input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(_Experts(gate_up_weight, down_weight), input, experts, weights)


class _Experts:
    """What transformers' grouped path reads of an experts module."""

    num_experts, has_gate = _EXPERTS, True
    has_bias = is_transposed = has_post_expert_norm = _is_expert_parallel = False

    def __init__(self, gate_up_weight: Tensor, down_weight: Tensor) -> None:
        self.gate_up_proj, self.down_proj = gate_up_weight, down_weight

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up


def _liger(input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(input, gate_up_weight, down_weight, experts.int(), weights)


def _routed_mlp(name: str, routing: str, spread: float) -> Benchmark:
    """Each token scores the experts at random, and each expert has a popularity of standard deviation `spread`."""

    def inputs(make: Maker, *shape: int) -> Inputs:
        scores = make(shape[0], _EXPERTS, dtype=torch.float32) + make(_EXPERTS, std=spread, dtype=torch.float32)
        chosen = scores.detach().topk(_TOP_K)
        weights = chosen.values.softmax(-1).to(make.dtype).requires_grad_()
        return _CASE.inputs(make, *shape) | {"experts": chosen.indices, "weights": weights}

    checked = dataclasses.replace(_CASE, inputs=inputs)
    grouped = installed("transformers")
    timed = dataclasses.replace(checked, plain=_transformers) if grouped else checked
    return op_benchmark(
        name, f"{_EXPERTS} experts of {_INNER}, top {_TOP_K}, {_TOKENS} x {_WIDTH}, {routing} routing", timed, _SHAPE,
        {"liger": _liger}, checked=checked, compiled=grouped, flops=18 * _TOKENS * _TOP_K * _WIDTH * _INNER,
    )  # fmt: skip


BENCHMARKS = [
    _routed_mlp("routed-mlp", "uneven", 0.3),
    _routed_mlp("routed-mlp-even", "even", 0.0),
    _routed_mlp("routed-mlp-skewed", "very skewed", 2.0),
]
