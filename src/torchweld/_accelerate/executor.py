"""Runs the programs of a model's repeated layers packed, or from CUDA graphs, as `accelerate` was asked to."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.options import Options
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.packer import Packer
from torchweld._accelerate.program import Program
from torchweld._accelerate.reader import Call
from torchweld._accelerate.replay import Uncapturable
from torchweld._accelerate.replay.job import Job
from torchweld._accelerate.replay.replayer import Replayer

PACKED, REPLAYED = "packed", "replayed"
_OTHERWISE = {PACKED: "padded", REPLAYED: "uncaptured"}


class Executor:
    """Saved models name this class."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.layers: weakref.WeakSet[Module] = weakref.WeakSet()
        self._packer = Packer(options.graphs)
        self._replayer = Replayer(self.layers, options.fp8)
        self._said: set[tuple[str, str]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self.options,)

    def run(self, call: Call, kind: object, program: Program, inputs: Sequence[Any], notes: dict[str, str]) -> Any:
        """Fills `notes` with why the call was not `PACKED` or `REPLAYED`, or with nothing where it was."""
        if self.options.pack:
            try:
                packed = program.packed()
                hidden, mask = packed.masking(*inputs)
                plan = self._packer.plan(hidden, mask, packed.is_causal)
            except Unpackable as reason:
                self.decline(PACKED, str(reason), notes)
            else:
                if plan is not None:
                    notes[PACKED] = ""
                    job = Job(packed.body, packed.body.prologue(*inputs, *plan), plan.tokens)
                    return packed.shaped(self._replayed(call, kind, job, notes) or job.run(), plan.tokens)
        if not self.options.graphs or not torch.is_grad_enabled():
            return program(*inputs)
        body = program.body()
        if body.obstacle:
            self.decline(REPLAYED, body.obstacle, notes)
            return program(*inputs)
        job = Job(body, body.prologue(*inputs), None)
        return self._replayed(call, kind, job, notes) or program.guarded(job.run)

    def _replayed(self, call: Call, kind: object, job: Job, notes: dict[str, str]) -> Sequence[Tensor] | None:
        """None if it has to run uncaptured. With no gradient to take, it does so without a word."""
        if not self.options.graphs or not torch.is_grad_enabled():
            return None
        if not any(getattr(input, "requires_grad", False) for input in job.inputs):
            return None
        try:
            if call.modes:
                raise Uncapturable("a dispatch mode is watching")
            if torch.is_anomaly_enabled():
                raise Uncapturable("anomaly detection is on")
            if getattr(call.module, "_is_fsdp_managed_module", False):
                raise Uncapturable("FSDP moves its weights")
            results = self._replayer.run(id(call.module), kind, job)
        except Uncapturable as reason:
            if str(reason):  # With none, it is captured again in the next step.
                self.decline(REPLAYED, str(reason), notes)
            return None
        notes[REPLAYED] = ""
        return results

    def runs_as_written(self, reason: str, is_on_host: bool) -> None:
        if is_on_host:
            self._replayer.release()
        elif torch.is_grad_enabled():
            for way, wanted in ((PACKED, self.options.pack), (REPLAYED, self.options.graphs)):
                if wanted:
                    self.decline(way, reason, {})

    def decline(self, way: str, reason: str, notes: dict[str, str]) -> None:
        notes[way] = f"it runs {_OTHERWISE[way]}, because {reason}"
        if (way, reason) not in self._said:
            self._said.add((way, reason))
            warnings.warn(f"torchweld runs a layer {_OTHERWISE[way]}, because {reason}", stacklevel=1)
