"""A whole training step of torchvision's ResNet-50, with random weights and a fixed batch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._accelerate.api import accelerate
from torchweld._bench.accuracy import check_model_gradients
from torchweld._bench.benchmark import CAPTURED, OURS, Benchmark, Run
from torchweld._capture import CapturedStep


def _problem(device: torch.device, batch: int) -> tuple[Any, Tensor, Tensor]:
    from torchvision.models import resnet50

    with device:
        torch.manual_seed(0)
        images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        return resnet50().to(memory_format=torch.channels_last), images, torch.randint(1000, (batch,))


def _backward(model: Any, images: Tensor, labels: Tensor, autocast: bool = True) -> None:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()


def _stepper(device: torch.device, convert: Callable[[Any], Any]) -> Run:
    model, *batch = _problem(device, 256)
    sgd = optim.SGD if convert is accelerate else torch.optim.SGD
    optimizer = sgd(model.parameters(), 1e-3, momentum=0.9, fused=True)
    converted: list[Any] = []

    def step() -> None:
        if not converted:  # Here, so that converting counts in the first call's time.
            converted.append(convert(model))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            _backward(converted[0], batch[0], batch[1])
        optimizer.step()
        optimizer.zero_grad()

    return step


def _contenders(device: torch.device) -> dict[str, Run]:
    torch.compiler.reset()
    converters: dict[str, Callable[[Any], Any]] = {
        OURS: accelerate,
        "eager": lambda model: model,
        "compile": torch.compile,
    }
    runs = {name: _stepper(device, convert) for name, convert in converters.items()}
    return runs | {CAPTURED: CapturedStep(_stepper(device, accelerate), warmup=1)}


def _check(device: torch.device) -> None:
    """The stem and the first stage, which have every kind of block."""
    resnet, images, labels = _problem(device, 8)
    plain = torch.nn.Sequential(*list(resnet.children())[:5], resnet.avgpool, torch.nn.Flatten())
    ours, exact = accelerate(copy.deepcopy(plain)), copy.deepcopy(plain)
    for model in (ours, plain, exact):
        _backward(model, images, labels % 256, autocast=model is not exact)
    check_model_gradients(ours, plain, exact)


BENCHMARKS = [
    Benchmark(
        "step-resnet",
        "ResNet-50, 256 x 224 x 224, channels-last, bf16 autocast, SGD",
        _check,
        _contenders,
        clock="wall",
    )
]
