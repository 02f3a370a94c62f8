"""The step of NVIDIA's default DLRM, built from our modules or from torch's."""

from typing import Any

import torch
from torch import Tensor

from torchweld._bench.benchmark import OURS
from torchweld._bench.steps.case import BACKEND, UNCAPTURED, Size, Step, has_backend
from torchweld._recipes.clicks import Clicks
from torchweld._recipes.dlrm import SIZES, DlrmLearner

_TABLES, _NUMBERS = 26, 13
_ROWS_AND_BATCH = {"full": (400_000, 65536), "shallow": (25_000, 4096), "tiny": (50, 32)}
_STEP = 1000  # Of the schedule.
# A peer's whole step cannot be captured, since torch's GradScaler syncs before a sparse update. Its dense part can.
_COMPILED: dict[str, dict[str, Any]] = {
    "compile": {},
    "compile-graphs": {"mode": "reduce-overhead"},
    BACKEND: {"backend": OURS},
}


def _problem(contender: str, device: torch.device, size: Size) -> tuple[DlrmLearner, Clicks]:
    rows, batch = _ROWS_AND_BATCH[size]
    layers, fused = SIZES["tiny" if size == "tiny" else "base"], contender in (OURS, UNCAPTURED)
    learner = DlrmLearner(layers, _NUMBERS, [rows] * _TABLES, fused, device, replay=contender == OURS)
    with device:
        ids = (torch.rand(batch, _TABLES) ** 8 * rows).long().clamp(max=rows - 1)
        return learner, Clicks(torch.rand(batch, _NUMBERS), ids, torch.rand(batch).round())


class DlrmCase:
    name = "step-dlrm"
    work = "DLRM, 26 tables of 400000 x 128, batch 65536, fp16 autocast, SGD; ours under CapturedStep"

    def contenders(self) -> list[str]:
        return [OURS, "eager", "compile", "compile-graphs", UNCAPTURED, *[BACKEND] * has_backend()]

    def step(self, contender: str, device: torch.device, size: Size = "full") -> Step:
        learner, clicks = _problem(contender, device, size)
        model: Any = learner.model
        if contender in _COMPILED:  # All but the lookup, whose sparse gradient does not compile.
            model.dense_part = torch.compile(model.dense_part, **_COMPILED[contender])

        def forward(batch: Clicks) -> Tensor:
            with torch.autocast(device.type, torch.float16, enabled=learner.mixed):
                return model(batch.numbers, batch.ids)

        return Step(model, [clicks], lambda batch: learner.train_step(batch, _STEP), forward)

    def check(self, device: torch.device, size: Size = "shallow") -> None:
        """After a step, our weights may be twice as far from an fp32 model's as the plain model's are."""
        problems = [_problem(contender, device, size) for contender in (OURS, "eager", "eager")]
        problems[2][0].mixed = False
        for learner, batch in problems:
            learner.train_step(batch, _STEP)
        ours, plain, exact = (torch.nn.utils.parameters_to_vector(each.model.parameters()) for each, _ in problems)
        error, theirs = torch.dist(ours, exact), torch.dist(plain, exact)
        if not error <= 2 * theirs + torch.finfo(exact.dtype).eps * exact.norm():
            raise AssertionError(f"the weights' error is {error:.3g}; the plain model's is {theirs:.3g}")
