"""Optimizer steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._bench.benchmark import OURS, Benchmark, Run, installed

Stepper = Callable[[list[Tensor]], Run]

_WIDTH = 1024
_BERT_LAYER = [
    *[(_WIDTH, _WIDTH), (_WIDTH,)] * 4, (4 * _WIDTH, _WIDTH), (4 * _WIDTH,), (_WIDTH, 4 * _WIDTH), *[(_WIDTH,)] * 5,
]  # fmt: skip
BERT_LARGE = [(30522, _WIDTH), (512, _WIDTH), (2, _WIDTH), *[(_WIDTH,)] * 3, *_BERT_LAYER * 24, (_WIDTH, _WIDTH)]
LLAMA_MATRICES = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)] * 16
GPT2_MATRICES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12


def parameters_with_gradients(
    shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    torch.manual_seed(0)
    params = [torch.randn(shape, device=device, dtype=dtype).mul_(0.02).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param).mul_(0.01)
    return params


def _benchmark(
    name: str,
    work: str,
    ours: Stepper,
    peers: Mapping[str, Stepper],
    bytes_each: float | None,
    shapes: Sequence[tuple[int, ...]] = BERT_LARGE,
    dtype: torch.dtype = torch.float32,
    step_error: float | None = None,
    **fields: Any,
) -> Benchmark:
    """`step_error` bounds the error as a share of how far a tensor moves, for a rule that rounds on the way."""

    def check(device: torch.device) -> None:
        params = parameters_with_gradients(shapes[: 24 if step_error is None else 7], device, dtype)
        start = [param.detach().double() for param in params]
        exact = [first.clone().requires_grad_() for first in start]
        for wide, param in zip(exact, params, strict=True):
            wide.grad = torch.as_tensor(param.grad).double()
        for step in (ours(params), ours(exact)):
            step()
            step()
        if step_error is None:
            torch.testing.assert_close(params, [wide.float() for wide in exact], rtol=1e-5, atol=1e-7)
            return
        for param, wide, first in zip(params, exact, start, strict=True):
            error, allowed = (param - wide).norm(), step_error * (wide - first).norm() + (wide.to(dtype) - wide).norm()
            if not error <= allowed:
                raise AssertionError(
                    f"a tensor of shape {tuple(param.shape)} is off by {error:.3g}, over {allowed:.3g}"
                )

    def contenders(device: torch.device) -> dict[str, Run]:
        steppers = {OURS: ours, **{peer: make for peer, make in peers.items() if installed(peer)}}
        return {name: make(parameters_with_gradients(shapes, device, dtype)) for name, make in steppers.items()}

    moved = None if bytes_each is None else round(bytes_each * sum(map(math.prod, shapes)))
    return Benchmark(name, work, check, contenders, moved, **fields)


def _apex(name: str, **options: Any) -> Stepper:
    def make(params: list[Tensor]) -> Run:
        import apex.optimizers

        return getattr(apex.optimizers, name)(params, **options).step

    return make


def _timm_lamb(params: list[Tensor]) -> Run:
    import timm.optim

    return timm.optim.Lamb(params, max_grad_norm=1.0).step


def _flash_adamw(params: list[Tensor]) -> Run:
    import flashoptim

    return flashoptim.FlashAdamW(params, master_weight_bits=32).step


def _clipped(make: Stepper) -> Stepper:
    def clipped(params: list[Tensor]) -> Run:
        step = make(params)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), step())

    return clipped


_ADAMW: dict[str, Stepper] = {
    "torch-fused": lambda params: torch.optim.AdamW(params, fused=True).step,
    "apex": _apex("FusedAdam", weight_decay=0.01),
}
_MUON: dict[str, Stepper] = {"torch": lambda params: torch.optim.Muon(params).step}
_ON_BERT = "BERT-large's 391 fp32 tensors"
BENCHMARKS = [
    _benchmark("adamw", f"AdamW, {_ON_BERT}", lambda params: optim.AdamW(params).step, _ADAMW, 28),
    _benchmark(
        "adamw-clip", f"AdamW with clipping, {_ON_BERT}", lambda params: optim.AdamW(params, max_grad_norm=1.0).step,
        {peer: _clipped(make) for peer, make in _ADAMW.items()}, 32,
    ),
    _benchmark(
        "lamb", f"LAMB with clipping, {_ON_BERT}", lambda params: optim.LAMB(params, max_grad_norm=1.0).step,
        {"timm": _timm_lamb, "apex": _apex("FusedLAMB")}, 44,
    ),
    _benchmark(
        "sgd", f"SGD with momentum, {_ON_BERT}", lambda params: optim.SGD(params, momentum=0.9).step,
        {
            "torch-fused": lambda params: torch.optim.SGD(params, momentum=0.9, fused=True).step,
            "apex": _apex("FusedSGD", lr=1e-3, momentum=0.9),
        },
        20,
    ),
    _benchmark(
        "novograd", f"NovoGrad, {_ON_BERT}", lambda params: optim.NovoGrad(params).step,
        {"apex": _apex("FusedNovoGrad")}, 24,
    ),
    _benchmark(
        "adafactor", f"Adafactor, {_ON_BERT}", lambda params: optim.Adafactor(params).step,
        {"torch": lambda params: torch.optim.Adafactor(params, foreach=True).step}, 20,
    ),
    _benchmark(
        "adamw-8bit", "AdamW, BERT-large's tensors in bf16, with remainders and 8-bit moments",
        lambda params: optim.AdamW(params, precision="remainder", state_dtype=torch.int8).step,
        {"flashoptim": _flash_adamw}, 14.25, dtype=torch.bfloat16, step_error=0.02,
    ),
    _benchmark(
        "muon", "Muon, the 112 fp32 matrices of a Llama of 1.2B parameters", lambda params: optim.Muon(params).step,
        _MUON, None, LLAMA_MATRICES, step_error=0.02,
    ),
    _benchmark(
        "muon-small", "Muon, GPT-2's 48 fp32 matrices", lambda params: optim.Muon(params).step,
        _MUON, None, GPT2_MATRICES, step_error=0.02, clock="wall",
    ),
    _benchmark(
        "adamw-many", "AdamW, 2000 tensors of 4096 values", lambda params: optim.AdamW(params).step, _ADAMW, None,
        [(4096,)] * 2000, clock="wall",
    ),
]  # fmt: skip
