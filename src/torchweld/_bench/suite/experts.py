"""Benchmarks of a mixture's experts, and their peers."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from torchweld._bench.accuracy import evaluate
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward, installed, op_benchmark
from torchweld._bench.cases import CASES
from torchweld._bench.tensorwise import loop_over_experts, tensorwise_linear
from torchweld._core.case import Drop, Inputs, Maker, Shape, map_tensors
from torchweld._ops.dense.experts.api import run_experts
from torchweld._ops.dense.experts.reference import Gate

_TOKENS, _WIDTH, _INNER, _EXPERTS, _TOP_K = _SHAPE = 8192, 2048, 768, 128, 8
_CASE = CASES["routed_mlp"]


def _transformers(
    drop: Drop, input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    return grouped_mm_experts_forward(_Experts(gate_up_weight, down_weight), input, experts, weights)


class _Experts:
    """What transformers' grouped path reads of an experts module."""

    has_gate = True
    has_bias = is_transposed = has_post_expert_norm = _is_expert_parallel = False

    def __init__(self, gate_up_weight: Tensor, down_weight: Tensor) -> None:
        self.num_experts, self.gate_up_proj, self.down_proj = len(down_weight), gate_up_weight, down_weight

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up


def _liger(input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(input, gate_up_weight, down_weight, experts.int(), weights)


def _inputs(spread: float, make: Maker, *shape: int) -> Inputs:
    """Each token scores the experts at random, and each expert has a popularity of standard deviation `spread`."""
    tokens, _, _, count, top_k = shape
    scores = make(tokens, count, dtype=torch.float32) + make(count, std=spread, dtype=torch.float32)
    chosen = scores.detach().topk(top_k)
    weights = chosen.values.softmax(-1).to(make.dtype).requires_grad_()
    return _CASE.inputs(make, *shape) | {"experts": chosen.indices, "weights": weights}


def _work(shape: Shape, routing: str) -> str:
    tokens, width, inner, count, top_k = shape
    return f"{count} experts of {inner}, top {top_k}, {tokens} x {width}, {routing} routing"


def _routed_mlp(name: str, routing: str, spread: float) -> Benchmark:
    checked = dataclasses.replace(_CASE, inputs=functools.partial(_inputs, spread))
    grouped = installed("transformers")
    timed = dataclasses.replace(checked, plain=_transformers) if grouped else checked
    return op_benchmark(
        name, _work(_SHAPE, routing), timed, _SHAPE, {"liger": _liger}, checked=checked, compiled=grouped,
        flops=18 * _TOKENS * _TOP_K * _WIDTH * _INNER,
    )  # fmt: skip


def _in_fp8(input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    return run_experts(
        input, gate_up_weight, down_weight, experts, weights, None, None, Gate(), input.dtype, (None, None)
    )


def _loop(linear: Callable[..., Tensor], gate_up_weight: Tensor, down_weight: Tensor, **routed: Tensor) -> Tensor:
    return loop_over_experts(
        linear, **routed, layers=[(gate_up_weight, None), (down_weight, None)], gate=Gate().__call__
    )


def _routed_mlp_in_fp8(name: str, shape: Shape) -> Benchmark:
    def check(device: torch.device) -> None:
        inputs = _inputs(0.3, Maker(device, torch.bfloat16), shape[0] // 8, *shape[1:])
        ours, upstream = evaluate(_in_fp8, inputs)
        yardstick, _ = evaluate(functools.partial(_loop, tensorwise_linear), inputs, upstream)
        inputs = map_tensors(lambda value: value.float() if value.is_floating_point() else value, inputs)
        for result, exact in evaluate(functools.partial(_loop, torch.nn.functional.linear), inputs, upstream)[
            0
        ].items():
            error, allowed = (torch.dist(results[result].float(), exact) for results in (ours, yardstick))
            if not error <= 1.05 * allowed:
                raise AssertionError(f"{result} has error {error:.3g}; the tensorwise recipe's is {allowed:.3g}")

    def contenders(device: torch.device) -> dict[str, Run]:
        torch.compiler.reset()
        torch.manual_seed(0)
        functions: dict[str, Callable[..., Tensor]] = {OURS: _in_fp8, f"{OURS}-bf16": _CASE.ours}
        if installed("transformers"):
            functions["compile"] = torch.compile(dataclasses.replace(_CASE, plain=_transformers).eager, dynamic=False)
        inputs = _inputs(0.3, Maker(device, torch.bfloat16), *shape)
        return {contender: forward_and_backward(function, inputs) for contender, function in functions.items()}

    return Benchmark(name, f"{_work(shape, 'uneven')}, in FP8 beside bf16", check, contenders)


BENCHMARKS = [
    _routed_mlp("routed-mlp", "uneven", 0.3),
    _routed_mlp("routed-mlp-even", "even", 0.0),
    _routed_mlp("routed-mlp-skewed", "very skewed", 2.0),
    _routed_mlp_in_fp8("routed-fp8", (4 * _TOKENS, *_SHAPE[1:])),
    _routed_mlp_in_fp8("routed-fp8-wide", (_TOKENS, 4096, 14336, 8, 2)),
]
