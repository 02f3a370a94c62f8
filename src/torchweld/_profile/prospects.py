"""What `accelerate` and its options would do to the modules that a recording saw."""

import collections
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchweld._accelerate import loss
from torchweld._accelerate.options import Options
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.program import Program
from torchweld._accelerate.selection import modules_to_convert
from torchweld._accelerate.trial import NotedCall, program_for
from torchweld._accelerate.unit import unit_of

# The arguments that mark padding, and whether a value other than zero stands for it.
_MASKS = {"attention_mask": False, "src_key_padding_mask": True, "key_padding_mask": True}
_MOST_MASKS, _MOST_MODELS = 32, 4


@dataclasses.dataclass
class Layer:
    """A module that `accelerate` would read, or has.

    Attributes:
        has: The options that it runs with; None if it has not been converted.
    """

    path: str
    is_repeated: bool
    has: Options | None
    program: Program

    def holds(self, path: str) -> bool:
        return path == self.path or path.startswith(self.path + ".")

    def within(self, path: str) -> str:
        return path[len(self.path) + 1 :]

    def would_replay(self) -> bool:
        return self.is_repeated and not (self.has and self.has.graphs) and not self.program.body().obstacle

    def would_pack(self) -> bool:
        if not self.is_repeated or (self.has and self.has.pack):
            return False
        try:
            self.program.packed()
        except Unpackable:
            return False
        return True


class Prospects:
    """Notes each module's first call. Afterwards Dynamo reads one layer of each kind, as `accelerate` would."""

    def __init__(self) -> None:
        self._models: collections.deque[tuple[str, Module]] = collections.deque(maxlen=_MOST_MODELS)
        self._calls: dict[str, NotedCall] = {}
        self._given_labels: dict[str, weakref.ref[Module]] = {}
        self._masks: dict[int, tuple[Tensor, bool]] = {}

    def note_model(self, name: str, model: Module) -> None:
        """It is kept, since a script's model may be gone by the time that the script ends."""
        self._models.append((name, model))

    def note_call(self, module: Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if path not in self._calls:
            self._calls[path] = NotedCall.of(args, kwargs)
        if isinstance(kwargs.get("labels"), Tensor):
            self._given_labels[path] = weakref.ref(module)
        for name in _MASKS.keys() & kwargs.keys():
            if type(mask := kwargs[name]) is Tensor and mask.dim() == 2 and len(self._masks) < _MOST_MASKS:
                self._masks[id(mask)] = mask, _MASKS[name]

    def forget(self) -> None:
        for notes in (self._models, self._calls, self._given_labels, self._masks):
            notes.clear()

    def padding(self) -> float:
        """The share of the positions in the recorded batches that were padding."""
        masks = self._masks.values()
        padded = sum(int(((mask != 0) == marks_padding).sum()) for mask, marks_padding in masks)
        return padded / max(sum(mask.numel() for mask, _ in masks), 1)

    def would_fuse_loss(self, path: str) -> bool:
        module = self._given_labels[path]() if path in self._given_labels else None
        return module is not None and loss.would_fuse(module)

    def layers(self, converted_too: bool, fp8: bool = False) -> list[Layer]:
        programs: dict[Any, Program | None] = {}
        layers: list[Layer] = []
        for path, module, is_repeated in self._candidates():
            unit = unit_of(module)
            if (unit and not (converted_too and is_repeated)) or any(layer.holds(path) for layer in layers):
                continue
            parts = [(type(part), *(param.shape for param in part.parameters(False))) for part in module.modules()]
            hooked = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
            if (kind := (is_repeated, hooked, *parts)) not in programs:
                options = Options(pack=is_repeated, graphs=is_repeated, fp8=fp8 and is_repeated)
                programs[kind] = program_for(module, self._calls[path], options)
            if (program := programs[kind]) is not None:
                layers.append(Layer(path, is_repeated, unit.options if unit else None, program))
        return layers

    def _candidates(self) -> Iterator[tuple[str, Module, bool]]:
        """Each before the modules inside it, which count only if it cannot be read."""
        for name, model in self._models:
            paths = {id(module): path for path, module in model.named_modules(prefix=name)}
            for module, is_repeated in modules_to_convert(model):
                if paths[id(module)] in self._calls:
                    yield paths[id(module)], module, is_repeated
