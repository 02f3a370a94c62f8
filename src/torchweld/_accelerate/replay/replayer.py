"""Decides for each call of a layer whether to replay it, capture it or run it uncaptured."""

import collections
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.replay import Uncapturable
from torchweld._accelerate.replay.cuda import Recorder
from torchweld._accelerate.replay.functions import CheckpointedCall, Recompute, Replay
from torchweld._accelerate.replay.job import Job
from torchweld._accelerate.replay.lanes import Forward, Lane, Result
from torchweld._accelerate.replay.recording import Recording, Shared
from torchweld._accelerate.routes import is_recomputing
from torchweld._core.versions import saved_tensor_hooks

MOST_SHAPES, MOST_LANES, MOST_CHANGES = 48, 4, 16
# Over 3 ms on an H100, which is longer than a slow host takes to launch a layer.
MOST_FLOPS = 2.5e12
MOST_BYTES = 192 * 2**20  # Of its input, over which a layer makes some twenty passes.
_CHECKPOINTED = "checkpointed"


class _Threads(threading.local):
    def __init__(self) -> None:
        self.forwards: weakref.WeakValueDictionary[Any, Forward] = weakref.WeakValueDictionary()


class Replayer:
    """Serves the repeated layers of one model.

    Args:
        layers: All those layers.
        in_fp8: Their products run in FP8, which takes the GPU less time and the host more.
    """

    def __init__(self, layers: "weakref.WeakSet[Module]", in_fp8: bool) -> None:
        self._layers, self._in_fp8 = layers, in_fp8
        self._leading: set[object] = set()
        self._lanes: dict[Any, list[Lane]] = collections.defaultdict(list)
        self._shapes: dict[Any, set[Any]] = collections.defaultdict(set)
        self._is_heavy: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
        self._changes = 0.0
        self._stopped: str | None = None
        self._thread, self._lock = _Threads(), threading.RLock()
        self._checkpointed: weakref.WeakSet[CheckpointedCall] = weakref.WeakSet()

    def release(self) -> None:
        """Gives the graphs' memory back, once any backward that needs it is done."""
        self._lanes.clear()
        self._shapes.clear()

    def run(self, layer: object, kind: object, job: Job) -> Sequence[Tensor]:
        """Raises `Uncapturable` before it has changed anything. Like layers have the same `kind`."""
        if (is_heavy := self._is_heavy.get(job.body)) is None:
            is_heavy = self._is_heavy[job.body] = self._weigh(job)
        if reason := job.body.obstacle or Recorder.obstacle(job.first):
            raise Uncapturable(reason)
        if is_heavy and not self._leads(layer):
            raise Uncapturable("replaying the layers before it keeps the host ahead, and graphs would cost memory")
        if saved_tensor_hooks() is not None or is_recomputing():
            return self._run_checkpointed(layer, job)
        if self._stopped:
            raise Uncapturable(self._stopped)
        with self._lock:
            forward, place = self._place(layer, (kind, Recorder.current_stream(job.first)), job)
        recording, chained = forward.advance(place, job)
        link = forward.result.link if forward.result and chained and job.first.requires_grad else None
        inputs = [job.inputs[at] for at in recording.differentiable]
        *results, link = Replay.apply(job, forward, recording, link, *inputs)
        forward.result = Result(results[0], link, job.tokens)
        return results

    def _weigh(self, job: Job) -> bool:
        """Whether it is so heavy that only the leading layers are worth replaying. Heavier ones get an obstacle.

        The first call decides for good, since memory for both ways would add up. Packed batches vary too much.
        """
        if job.tokens is not None:
            return False
        weight = job.flops() / MOST_FLOPS if job.first.dim() <= 3 else 0.0
        if job.first.nbytes > MOST_BYTES or weight > (2 if self._in_fp8 else 1):
            job.body.obstacle = "it keeps the GPU busy anyway, and copying results out of a graph would slow it"
        return weight > 1

    def _leads(self, layer: object) -> bool:
        """Whether it is in the first half of the layers to be called."""
        if 2 * len(self._leading) < len(self._layers):
            self._leading.add(layer)
        return layer in self._leading

    def _trainable_bytes(self) -> int:
        return sum(param.nbytes for layer in self._layers for param in layer.parameters() if param.requires_grad)

    def _place(self, layer: object, kind: Any, job: Job) -> tuple[Forward, int]:
        forward = self._thread.forwards.get((kind, job.shapes[0]))
        # A layer that comes up again starts another forward, unless the model applies it several times in a row.
        if forward is None or forward.is_over or (layer in forward.layers and not forward.continues_with(job)):
            forward = self._thread.forwards[kind, job.shapes[0]] = self._start(layer, kind, job)
        if forward.is_recording:
            return forward, self._captured(forward.lane, job, lambda: forward.record(layer, job))
        if (place := forward.find(layer, job)) is not None:
            return forward, place
        if self._changes > MOST_CHANGES - 1:
            raise Uncapturable("its layers keep changing, or do not always run in one order")
        forward.lane.is_stale = True
        raise Uncapturable("")

    def _start(self, layer: object, kind: Any, job: Job) -> Forward:
        self._changes = max(self._changes - 0.01, 0)  # Now and then is no reason to give up.
        lanes = self._lanes[kind]
        free = [lane for lane in lanes if lane.is_free]
        if not free and len(lanes) >= MOST_LANES:
            raise Uncapturable(f"more than {MOST_LANES} forwards are waiting for their backward")
        key = layer, job.body, job.shapes
        lane = self._fitting_lane(kind, free[0] if free else None, job, key)
        return lane.start(key)

    def _fitting_lane(self, kind: Any, lane: Lane | None, job: Job, key: Any) -> Lane:
        self._shapes[kind].add(job.shapes)
        if len(self._shapes[kind]) > MOST_SHAPES:
            self._stop(f"its batches have more than {MOST_SHAPES} shapes. With pack=True, they would have few")
        size, lanes = math.prod(job.shapes[0][0]), self._lanes[kind]
        if lane is not None:
            tape = lane.tapes.get(key)
            has_changed = lane.is_stale or bool(tape and tape[0][1].addresses != job.addresses())
            if size <= lane.size and not has_changed:
                return lane
            self._changes += has_changed
            if self._changes > MOST_CHANGES:
                self._stop("its weights keep moving")
            size = max(size, lane.size)
        new = Lane(job.first.device, size)
        if lane is None:
            lanes.append(new)
        else:
            lanes[lanes.index(lane)] = new
        return new

    def _stop(self, reason: str) -> NoReturn:
        self._stopped = reason
        self.release()
        raise Uncapturable(reason)

    def _captured(self, lane: Lane, job: Job, capture: Callable[[], Any]) -> Any:
        try:
            kept = lane.prepare(job)
            # The lane's memory is not freed as backward goes on, so gradients and the optimizer need their own.
            is_first = len(lane.tapes) <= 1
            if is_first and lane.recorder.room() < 1.5 * kept + 3 * self._trainable_bytes():
                self._stop("the GPU has too little memory to spare")
            return capture()
        except Uncapturable as obstacle:
            if not self._stopped:
                job.body.obstacle = str(obstacle)
            raise
        except torch.OutOfMemoryError:
            reason = "the GPU has too little memory to spare"
        except RuntimeError as error:
            reason = f"capturing it failed ({str(error).splitlines()[0]})"
        self._stop(reason)

    def _run_checkpointed(self, layer: object, job: Job) -> Sequence[Tensor]:
        """A checkpoint's forward and its recomputation must save the same tensors, even if graphs stop in between."""
        if job.body.has_effects:
            raise Uncapturable("it is checkpointed, and updates buffers")
        captured = None
        try:
            if self._stopped:
                raise Uncapturable(self._stopped)
            with self._lock:
                captured = self._checkpointed_recording(layer, job)
        except Uncapturable:
            if not self._checkpointed:
                raise
        self._checkpointed.add(call := CheckpointedCall(job, captured))
        return Recompute.apply(job, call, *(input for input in job.inputs if isinstance(input, Tensor)))

    def _checkpointed_recording(self, layer: object, job: Job) -> tuple[Lane, Recording]:
        kind, key = (_CHECKPOINTED, Recorder.current_stream(job.first), job.first.device), (layer, job.body, job.shapes)
        lane = self._fitting_lane(kind, next(iter(self._lanes[kind]), None), job, key)
        if not lane.tapes.get(key):
            lane.holder = None
            lane.tapes[key] = [
                (layer, self._captured(lane, job, lambda: Recording(job, lane.recorder, Shared(), False)))
            ]
        return lane, lane.tapes[key][0][1]
