"""The rule that fuses a language model's output layer with its loss."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate import probe
from torchweld._accelerate.deferred import DeferredLogits, Head
from torchweld._accelerate.swap import Forward, Fusion, Unfit, linear_parts, own_class
from torchweld._core.backend import reference_is_forced
from torchweld._core.precision import autocast_dtype

_IGNORED = -100


def _target_bound(labels: Tensor) -> Callable[[int, int], int | None]:
    """Starts counting the labels now. The host reads the count at the loss, with the whole forward queued behind it."""
    on_gpu = labels.is_cuda
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return lambda ignore_index, rows: None
    count = (labels != _IGNORED).sum().to("cpu", non_blocking=on_gpu)
    arrived = torch.cuda.current_stream(labels.device).record_event() if on_gpu else None

    def bound(ignore_index: int, rows: int) -> int | None:
        if arrived is not None:
            arrived.synchronize()
        # Gathering the counted rows pays only if it leaves some out.
        return int(count) if ignore_index == _IGNORED and int(count) < 0.95 * rows else None

    return bound


def _resolved(value: Any) -> Any:
    if not isinstance(value, DeferredLogits):
        return value
    return None if value.head.fused else value.real()


def _without_deferred(output: Any) -> Any:
    if isinstance(output, Mapping):
        return type(output)(**{name: _resolved(value) for name, value in output.items()})
    return tuple(map(_resolved, output)) if type(output) is tuple else _resolved(output)


@dataclasses.dataclass(frozen=True)
class LossFusion(Fusion):
    kind = "output layer + loss"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels, layer = kwargs.get("labels"), module.get_output_embeddings()
        training = reference_is_forced() or (module.training and torch.is_grad_enabled())
        parts = linear_parts(layer) if training and isinstance(labels, Tensor) and layer is not None else None
        if parts is None or labels is None:
            return original(module, *args, **kwargs)
        # Labels that come already shifted are not the ones counted.
        bound = _target_bound(labels) if kwargs.get("shift_labels") is None else lambda ignore_index, rows: None

        def defer(hidden: Tensor) -> Any:
            def compute() -> Tensor:
                return type(layer).forward(layer, hidden)

            return DeferredLogits(Head(*parts, bound), hidden, autocast_dtype(hidden) or hidden.dtype, compute)

        vars(layer)["forward"] = defer
        try:
            return _without_deferred(original(module, *args, **kwargs))
        finally:
            del vars(layer)["forward"]

    def check(self, module: Any) -> None:
        weight = module.get_output_embeddings().weight
        usable = all(type(param) is torch.nn.Parameter and not param.is_meta for param in module.parameters())
        twin = probe.replica(module, training=False, own_weights=usable)
        tokens = torch.randint(min(len(weight), 100), (2, 6)).to(weight.device if usable else "cpu")
        inputs = {"input_ids": tokens, "labels": tokens.clone()}
        inputs["labels"][0, -2:] = _IGNORED
        with torch.no_grad():
            try:
                expected = twin(**inputs)
            except Exception as error:  # The model's own code may raise anything.
                raise Unfit(f"it could not be run on a few tokens ({type(error).__name__}: {error})") from None
            try:
                actual = self.run(twin, type(twin).forward, (), inputs)
            except (TypeError, AttributeError, ValueError) as error:
                raise Unfit(f"its loss needs the real logits ({error})") from None
        losses, logits = zip(
            *((out["loss"], out.get("logits")) if isinstance(out, Mapping) else out[:2] for out in (actual, expected)),
            strict=True,
        )
        if logits[0] is not None:
            raise Unfit("its loss is not a cross entropy of the output layer's own result")
        if not probe.agree(losses[0], losses[1], max(1e-4, 2 * torch.finfo(logits[1].dtype).eps)):
            raise Unfit("its loss differs from the fused form's")


def match(module: Module) -> Fusion | None:
    kind = own_class(module)
    if not hasattr(kind, "get_output_embeddings") or "labels" not in inspect.signature(kind.forward).parameters:
        return None
    layer = kind.get_output_embeddings(module)
    if layer is None:
        return None
    if not isinstance(layer, torch.nn.Linear):
        raise Unfit(f"its output layer is a {type(layer).__name__}, not a plain linear layer")
    return LossFusion()
