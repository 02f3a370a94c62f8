"""A whole training step of NVIDIA's default DLRM, with random weights and a fixed batch."""

from typing import Any

import torch

from torchweld._bench.benchmark import CAPTURED, OURS, Benchmark, Run
from torchweld._bench.suite.embedding import BATCH, TABLE_ROWS, TABLES
from torchweld._ops.embedding.lookup.cases import skewed_ids
from torchweld._recipes.clicks import Clicks
from torchweld._recipes.dlrm import SIZES, DlrmLearner

_STEP = 1000  # Of the schedule.


def _problem(device: torch.device, fused: bool, shrink: int = 1, replay: bool = False) -> tuple[DlrmLearner, Clicks]:
    rows, batch = TABLE_ROWS // shrink, BATCH // shrink
    learner = DlrmLearner(SIZES["base"], 13, [rows] * TABLES, fused, device, replay)
    numbers, labels = torch.rand(batch, 13, device=device), torch.rand(batch, device=device).round()
    return learner, Clicks(numbers, skewed_ids(rows, batch, TABLES, device=device), labels)


def _stepper(device: torch.device, contender: str) -> Run:
    learner, batch = _problem(device, contender in (OURS, CAPTURED), replay=contender == CAPTURED)
    if contender == "compile":  # All but the lookup, whose sparse gradient does not compile.
        model: Any = learner.model
        model.dense_part = torch.compile(model.dense_part)
    return lambda: learner.train_step(batch, _STEP)


def _contenders(device: torch.device) -> dict[str, Run]:
    torch.compiler.reset()
    return {name: _stepper(device, name) for name in (OURS, "eager", "compile", CAPTURED)}


def _check(device: torch.device) -> None:
    """After a step, our weights may be twice as far from an fp32 model's as the plain model's are."""
    problems = [_problem(device, fused, 16) for fused in (True, False, False)]
    problems[2][0].mixed = False
    for learner, batch in problems:
        learner.train_step(batch, _STEP)
    ours, plain, exact = (torch.nn.utils.parameters_to_vector(learner.model.parameters()) for learner, _ in problems)
    if not (error := torch.dist(ours, exact)) <= 2 * torch.dist(plain, exact):
        raise AssertionError(f"the weights' error is {error:.3g}; the plain model's is {torch.dist(plain, exact):.3g}")


BENCHMARKS = [
    Benchmark(
        "step-dlrm",
        "DLRM, 26 tables of 400000 x 128, batch 65536, fp16 autocast, SGD",
        _check,
        _contenders,
        clock="wall",
    )
]
