"""The step of an existing model: ours after `accelerate`, with our optimizer; a peer's with torch's fused one."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._accelerate.api import accelerate
from torchweld._bench.accuracy import check_model_gradients
from torchweld._bench.benchmark import OURS, installed
from torchweld._bench.steps.case import BACKEND, UNCAPTURED, Size, Step, has_backend
from torchweld._bench.steps.peers import PEERS
from torchweld._bench.steps.workloads import Batch, Workload
from torchweld._bench.tensorwise import fp8_layers_of, use_tensorwise_recipe

_LIBRARIES = ("liger", "torchao")


@dataclasses.dataclass(frozen=True)
class AcceleratedCase:
    """
    Attributes:
        options: The arguments of `accelerate` that are turned on.
        peers: Those besides `eager` and `compile`.
    """

    name: str
    work: str
    workload: Workload
    options: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()

    def contenders(self) -> list[str]:
        peers = [peer for peer in self.peers if peer not in _LIBRARIES or installed(peer)]
        variants = [UNCAPTURED] * ("graphs" in self.options) + [BACKEND] * has_backend()
        return [OURS, "eager", "compile", *peers, *variants]

    def step(self, contender: str, device: torch.device, size: Size = "full") -> Step:
        model, batches = self._problem(device, size)
        ours = contender in (OURS, UNCAPTURED)
        update = _updater([param for param in model.parameters() if param.requires_grad], ours, self.workload.sgd)

        @functools.cache
        def convert() -> None:
            if ours:
                self._accelerate(model, without=("pack", "graphs") if contender == UNCAPTURED else ())
            else:
                PEERS[contender](model, self.workload.layer, len(batches) > 1)

        def forward(batch: Batch) -> Tensor:
            convert()
            return self._loss(model, batch, self.workload.autocast)

        def train(batch: Batch) -> Tensor:
            loss = forward(batch)
            loss.backward()
            update()
            return loss.detach()

        return Step(model, batches, train, forward)

    def check(self, device: torch.device, size: Size = "shallow") -> None:
        plain, batches = self._problem(device, size)
        for module in plain.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        ours, exact = self._accelerate(copy.deepcopy(plain)), copy.deepcopy(plain).float()
        self._loss(ours, batches[0], self.workload.autocast).backward()
        use_tensorwise_recipe(plain, fp8_layers_of(ours))
        for model in (plain, exact):
            self._loss(model, batches[0], self.workload.autocast and model is plain).backward()
        trained = ([param for param in model.parameters() if param.requires_grad] for model in (ours, plain, exact))
        check_model_gradients(*map(torch.nn.ParameterList, trained))

    def _problem(self, device: torch.device, size: Size) -> tuple[Any, list[Batch]]:
        with device:
            torch.manual_seed(0)
            model = self.workload.model(size).train()
            return model, self.workload.batches(model, size)

    def _accelerate(self, model: Any, without: tuple[str, ...] = ()) -> Any:
        return accelerate(model, **{option: True for option in self.options if option not in without})

    def _loss(self, model: Any, batch: Batch, autocast: bool) -> Tensor:
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=autocast):
            return self.workload.loss(model, batch)


def _updater(params: list[Any], ours: bool, sgd: bool) -> Callable[[], None]:
    optimizer: torch.optim.Optimizer
    if sgd:
        optimizer = (optim.SGD if ours else torch.optim.SGD)(params, 1e-3, momentum=0.9, fused=True)
    elif ours:
        optimizer = optim.AdamW(params, 1e-5, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(params, 1e-5, fused=True)

    def update() -> None:
        if not ours and not sgd:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update
