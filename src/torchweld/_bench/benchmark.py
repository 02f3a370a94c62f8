"""The record of one benchmark, and the benchmark of an op's forward and backward."""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from importlib.machinery import ExtensionFileLoader
from typing import Any, Literal

import torch
from torch import Tensor

from torchweld._bench.accuracy import check_case
from torchweld._core.case import Case, Inputs, Maker, Shape, as_tuple, leaves

Run = Callable[[], Any]
OURS = "torchweld"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """
    Attributes:
        check: Raises AssertionError if our result is wrong.
        contenders: Ours and every installed peer, ready to run on the same work.
        bytes, flops: The least that the work moves or computes, where one of them sets its floor.
        clock: Which time is the headline.
    """

    name: str
    work: str
    check: Callable[[torch.device], Any]
    contenders: Callable[[torch.device], dict[str, Run]]
    bytes: int | None = None
    flops: int | None = None
    clock: Literal["kernel", "wall"] = "kernel"


def installed(peer: str) -> bool:
    modules = {"liger": "liger_kernel", "apex": "amp_C", "torch-fused": "torch", "cudnn": "torch"}
    spec = importlib.util.find_spec(modules.get(peer, peer))
    # Several packages are named apex, ours too. Only in NVIDIA's own build is this module a compiled extension.
    return spec is not None and (peer != "apex" or isinstance(spec.loader, ExtensionFileLoader))


def forward_and_backward(function: Callable[..., Any], inputs: Inputs) -> Run:
    wanted = list(leaves(inputs).values())
    upstream: list[Tensor] = []

    def run() -> None:
        outputs = as_tuple(function(**inputs))
        if not upstream:
            upstream.extend(torch.randn_like(out) for out in outputs)
        torch.autograd.grad(outputs, wanted, upstream)

    return run


def op_benchmark(
    name: str,
    work: str,
    case: Case,
    shape: Shape,
    peers: Mapping[str, Callable[..., Any]],
    dtype: torch.dtype = torch.bfloat16,
    backward: bool = True,
    checked: Case | None = None,
    compiled: bool = True,
    **fields: Any,
) -> Benchmark:
    """`checked` stands in for a case whose random numbers the oracle cannot repeat.

    `compiled` is False where the plain form is a long loop, which torch.compile would unroll.
    """

    def check(device: torch.device) -> None:
        sample = checked or case
        # An eighth of the batch, so that the float64 oracle fits beside it.
        check_case(sample, sample.inputs(Maker(device, dtype), max(shape[0] // 8, 1), *shape[1:]))

    def contenders(device: torch.device) -> dict[str, Run]:
        torch.compiler.reset()
        functions = {OURS: case.ours, "eager": case.eager}
        if compiled:
            functions["compile"] = torch.compile(case.eager, dynamic=False)
        functions.update({peer: function for peer, function in peers.items() if installed(peer)})
        runs = {}
        for contender, function in functions.items():
            torch.manual_seed(0)
            inputs = case.inputs(Maker(device, dtype), *shape)  # Its own, since some peers overwrite theirs.
            runs[contender] = forward_and_backward(function, inputs) if backward else _forward(function, inputs)
        return runs

    return Benchmark(name, work, check, contenders, **fields)


def _forward(function: Callable[..., Any], inputs: Inputs) -> Run:
    return lambda: function(**inputs)
