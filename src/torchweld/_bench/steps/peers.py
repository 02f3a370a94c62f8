"""What each peer does to a model, at its best ordinary settings."""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._bench.benchmark import OURS
from torchweld._bench.steps.case import BACKEND
from torchweld._bench.steps.workloads import IGNORED


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _layers(model: Any, layer: str | None) -> list[Any]:
    layers = [module for module in model.modules() if type(module).__name__ == layer] if layer else [model]
    if not layers:
        raise RuntimeError(f"this version of {type(model).__name__} has no {layer} to compile")
    return layers


def _compile(model: Any, layer: str | None, dynamic: bool, **options: Any) -> None:
    """Each layer and the loss on their own, which is faster than compiling a whole transformer."""
    for module in _layers(model, layer):
        module.compile(dynamic=dynamic, **options)
    compiler, model = functools.partial(torch.compile, dynamic=dynamic, **options), _unwrapped(model)
    if hasattr(model, "lm_head"):
        model.loss_function = compiler(model.loss_function)
    elif hasattr(model, "cls"):
        _score_labelled_rows(model, compiler)


def _score_labelled_rows(model: Any, compiler: Callable[..., Any]) -> None:
    """A masked LM's head skips the rows with no label, as ours does. They are found once, as a collator would."""

    @functools.cache
    def labelled(labels: Tensor) -> Tensor:
        return (labels.flatten() != IGNORED).nonzero()[:, 0]

    @compiler
    def loss(hidden: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(model.cls(hidden.flatten(0, 1)[rows]), labels.flatten()[rows])

    def forward(input_ids: Tensor, labels: Tensor) -> Any:
        return types.SimpleNamespace(loss=loss(model.bert(input_ids)[0], labels, labelled(labels)))

    model.forward = forward


def _compile_graphs(model: Any, layer: str | None, dynamic: bool) -> None:
    _compile(model, layer, dynamic, mode="reduce-overhead")
    model.register_forward_pre_hook(lambda *_: torch.compiler.cudagraph_mark_step_begin())


def _torchao(model: Any, layer: str | None, dynamic: bool) -> None:
    from torchao.float8 import convert_to_float8_training

    for module in _layers(model, layer):
        convert_to_float8_training(module)  # Its default has one scale for each tensor.
    _compile(model, layer, dynamic)


def _liger(model: Any, layer: str | None, dynamic: bool) -> None:
    """Liger replaces names in the model's Python module for good, so other models get them back between its calls."""
    inner = _unwrapped(model)
    names = vars(sys.modules[type(inner).__module__])
    before = dict(names)
    patches = importlib.import_module("liger_kernel.transformers")
    getattr(patches, f"apply_liger_kernel_to_{inner.config.model_type}")(model=inner)
    patched = dict(names)
    names.update(before)
    model.register_forward_pre_hook(lambda *_: names.update(patched))
    model.register_forward_hook(lambda *_: names.update(before), always_call=True)


# Each takes the model, the name of its repeated layer and whether lengths vary, and converts the model in place.
PEERS: dict[str, Callable[[Any, str | None, bool], None]] = {
    "eager": lambda model, layer, dynamic: None,
    "compile": _compile,
    "compile-graphs": _compile_graphs,
    "liger": _liger,
    "torchao": _torchao,
    BACKEND: functools.partial(_compile, backend=OURS),
}
