"""Which graphs may use which memory, and when."""

import weakref
from typing import Any

import torch
from torch import Tensor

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


class Forward:
    """One pass along a tape. The autograd nodes of its layers keep it alive, and with it the lane is taken.

    Attributes:
        is_recording: The tape is new, and grows with each layer.
        is_over: Backward has begun.
        result_hooks: The hooks on the last layer's first result.
    """

    def __init__(self, lane: Lane, tape: Tape, is_recording: bool) -> None:
        self.lane, self.tape, self.is_recording = lane, tape, is_recording
        self.is_over = False
        self.result_hooks: Any = None
        self.layers: set[object] = set()
        self._next = 0
        self._result: tuple[Any, int] = lambda: None, 0
        self._loaded: dict[int, tuple[Tensor, int]] = {}

    def is_last_result(self, tensor: Tensor) -> bool:
        """Whether the tensor is what the last layer returned first, unchanged."""
        return self._result[0]() is tensor and self._result[1] == tensor._version

    def returned(self, result: Tensor) -> None:
        self._result = weakref.ref(result), result._version
        if result.requires_grad:
            result.register_hook(lambda grad: None).remove()  # Makes the dictionary that later hooks go into.
        self.result_hooks = result._backward_hooks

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
        if is_kept and not self.is_last_result(job.first):
            return None
        for at, target in zip(job.body.arguments[1:], recording.arguments[1:], strict=True):
            given, version = self._loaded.get(target.data_ptr(), (job.inputs[at], job.inputs[at]._version))
            if given is not job.inputs[at] or version != given._version:
                return None
        return place

    def record(self, layer: object, job: Job) -> int:
        shared: Any = self.lane.shared
        follows = job.tokens is None and self.is_last_result(job.first)
        self.tape.append((layer, Recording(job, self.lane.recorder, shared, follows)))
        return len(self.tape) - 1

    def advance(self, place: int, job: Job) -> tuple[Recording, bool]:
        """Loads the arguments for the recording at this place. Also says whether its first came from the one before."""
        layer, recording = self.tape[place]
        chained = recording.follows and self._next == place and self.is_last_result(job.first)
        with torch.no_grad():
            if not chained:
                job.load(job.body.arguments[0], recording.arguments[0])
            for at, target in zip(job.body.arguments[1:], recording.arguments[1:], strict=True):
                if target.data_ptr() not in self._loaded:
                    job.load(at, target)
                    self._loaded[target.data_ptr()] = job.inputs[at], job.inputs[at]._version
        self.layers.add(layer)
        self._next = place + 1
        return recording, chained
