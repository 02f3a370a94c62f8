"""Which graphs may use which memory, and when."""

import weakref
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.packing.tokens import Tokens
from torchweld._accelerate.replay.cuda import Recorder
from torchweld._accelerate.replay.job import Job
from torchweld._accelerate.replay.recording import Recording, Shared, warm_up

Tape = list[tuple[object, Recording]]  # Each recording with its layer.


class Lane:
    """
    Attributes:
        size: The elements of the largest input that it has memory for. Smaller shapes fit into the blocks of larger
            ones, but not the other way round, so a larger input gets a new lane in this one's place.
        is_stale: A tape no longer fits the model. Its graphs cannot be freed alone, so the lane will be replaced.
        shared: What the tape that is being recorded holds.
        holder: Under checkpointing, the call whose forward was replayed last.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        self.recorder, self.size = Recorder(device), size
        self.tapes: dict[Any, Tape] = {}
        self.is_stale = False
        self.shared: Shared | None = None
        self.holder: Any = None
        self._kept_bytes: dict[Any, int] = {}
        self._forward: Any = lambda: None

    @property
    def is_free(self) -> bool:
        return self._forward() is None

    def start(self, key: Any) -> "Forward":
        is_new = not self.tapes.get(key)
        self.shared = Shared() if is_new else None
        forward = Forward(self, self.tapes.setdefault(key, []), is_new)
        self._forward = weakref.ref(forward)
        return forward

    def prepare(self, job: Job) -> int:
        """Warms the job's body up, once for each shape. Returns the bytes that it keeps for backward."""
        if (key := (job.body, job.shapes)) not in self._kept_bytes:
            self._kept_bytes[key] = warm_up(job, self.recorder)
            self.recorder.release_cache()
        return self._kept_bytes[key]


class Result:
    """The user's copy of a layer's first result, as the layer returned it."""

    __slots__ = "_hooks", "_link", "_tensor", "_tokens", "_version"

    def __init__(self, tensor: Tensor, link: Tensor, tokens: Tokens | None) -> None:
        # The link's node holds this object, so the link must go with the tensor, or the lane would stay taken.
        self._link = held = [link]
        self._tensor = weakref.ref(tensor, lambda _: held.clear())
        self._version, self._tokens = tensor._version, tokens
        if tensor.requires_grad:
            tensor.register_hook(_nothing).remove()  # Makes the dictionary that later hooks go into.
        self._hooks = tensor._backward_hooks

    @property
    def link(self) -> Tensor:
        return self._link[0]

    def starts(self, job: Job) -> bool:
        """Whether it is the job's first argument, unchanged."""
        return self._version == job.first._version and self._tensor() is job.first and self._tokens is job.tokens

    def has_watched_gradient(self) -> bool:
        """In backward: whether a hook, `retain_grad` or `autograd.grad` may ask for it."""
        is_retained = (tensor := self._tensor()) is not None and tensor.retains_grad
        return bool(self._hooks) or is_retained or not torch.autograd._is_checkpoint_valid()


def _nothing(grad: Tensor) -> None:
    return None


class Forward:
    """One pass along a tape. The autograd nodes of its layers keep it alive, and with it the lane is taken.

    Attributes:
        is_recording: The tape is new, and grows with each layer.
        is_over: Backward has begun.
        result: The last layer's.
    """

    def __init__(self, lane: Lane, tape: Tape, is_recording: bool) -> None:
        self.lane, self.tape, self.is_recording = lane, tape, is_recording
        self.is_over = False
        self.result: Result | None = None
        self.layers: set[object] = set()
        self._next = 0
        self._loaded: dict[int, tuple[Tensor, int]] = {}

    def continues_with(self, job: Job) -> bool:
        return self.result is not None and self.result.starts(job)

    def find(self, layer: object, job: Job) -> int | None:
        """The place on the tape that can stand for this call. Layers may be skipped, but not run in another order."""
        place = next((place for place in range(self._next, len(self.tape)) if self.tape[place][0] == layer), None)
        if place is None:
            return None
        recording = self.tape[place][1]
        if recording.body is not job.body or recording.shapes != job.shapes or recording.addresses != job.addresses():
            return None
        # Loading other values must not overwrite what an earlier layer's backward will read.
        is_kept = recording.follows and self._next == place and self.tape[place - 1][1].keeps_result
        if is_kept and not self.continues_with(job):
            return None
        for at, target in zip(job.body.arguments[1:], recording.arguments[1:], strict=True):
            given, version = self._loaded.get(target.data_ptr(), (job.inputs[at], job.inputs[at]._version))
            if given is not job.inputs[at] or version != given._version:
                return None
        return place

    def record(self, layer: object, job: Job) -> int:
        shared: Any = self.lane.shared
        follows = self.continues_with(job) and (job.tokens is None or shared.result.is_contiguous())
        self.tape.append((layer, Recording(job, self.lane.recorder, shared, follows)))
        return len(self.tape) - 1

    def advance(self, place: int, job: Job) -> tuple[Recording, bool]:
        """Loads the arguments for the recording at this place. Also says whether its first came from the one before."""
        layer, recording = self.tape[place]
        chained = recording.follows and self._next == place and self.continues_with(job)
        if not chained:
            job.load(job.body.arguments[0], recording.arguments[0])
        for at, target in zip(job.body.arguments[1:], recording.arguments[1:], strict=True):
            if target.data_ptr() not in self._loaded:
                job.load(at, target)
                self._loaded[target.data_ptr()] = job.inputs[at], job.inputs[at]._version
        self.layers.add(layer)
        self._next = place + 1
        return recording, chained
