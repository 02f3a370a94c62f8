"""A training run: ours, and on request its plain-torch twin, taking turns on the same batches."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchweld._recipes import checkpoint, ranks
from torchweld._recipes.recipe import InputError, Learner, Options, Recipe, can_replay, replaying

_MANY_PASSES = 3
_STEPS_TO_DIVERGE = 3
_STEPS_BETWEEN_SYNCS = 10
_WARM_UP_STEPS = 2  # They compile kernels, so they are left out of the speed.
_TRAINING_PER_SAVING = 20  # A checkpoint is written whenever that keeps saving to this fraction of the time.


@dataclasses.dataclass
class Track:
    """One learner and what has been measured of it."""

    learner: Learner
    losses: list[float] = dataclasses.field(default_factory=list)
    timed_units: int = 0
    timed_seconds: float = 0.0
    data_seconds: float = 0.0  # Waited for the timed steps' batches.
    peak_gpu_bytes: int = 0

    @property
    def units_per_second(self) -> float:
        """What the user gets, the wait for data included."""
        return self.timed_units / (self.timed_seconds + self.data_seconds) if self.timed_seconds else 0.0

    @property
    def units_per_step_second(self) -> float:
        return self.timed_units / self.timed_seconds if self.timed_seconds else 0.0


class Run:
    def __init__(
        self, make_recipe: Callable[[Options], Recipe], options: Options, baseline: bool, folder: Path | None
    ) -> None:
        # Only the first rank touches the folder, so machines need not share it.
        saved = ranks.from_first(None if folder is None or ranks.rank() else checkpoint.load(folder))
        recipe = make_recipe(options.resumed(saved["settings"]) if saved else options)
        self.recipe, self.folder, self.device = recipe, folder, recipe.device
        self._settings = {**recipe.settings, "--baseline": baseline}
        if ranks.count() > recipe.batch:
            raise InputError(
                f"a batch of {recipe.batch} cannot be split over {ranks.count()} ranks; use fewer, or a larger --batch"
            )
        if folder is not None and saved:
            checkpoint.check_settings(folder, saved, self._settings)
        elif folder is not None and ranks.rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
        self.tracks = {"torchweld": Track(recipe.learner(True))}
        if baseline:
            twin = self.tracks["baseline"] = Track(recipe.learner(False))
            twin.learner.model.load_state_dict(self.tracks["torchweld"].learner.model.state_dict())
        # The twin has no CUDA graph, so every other stretch of ours runs without one and is timed apart.
        ours = self.tracks["torchweld"]
        self.uncaptured = Track(ours.learner) if baseline and can_replay(self.device) else None
        for name, state in (saved["tracks"] if saved else {}).items():
            self.tracks[name].learner.load_state_dict(state)
            self.tracks[name].losses = state["losses"]

    @property
    def step(self) -> int:
        return len(self.tracks["torchweld"].losses)

    def cautions(self, steps: int) -> Iterator[str]:
        """What the user should know before training up to that step."""
        recipe = self.recipe
        if recipe.units_per_pass and (passes := steps * recipe.units_per_step / recipe.units_per_pass) >= _MANY_PASSES:
            yield (
                f"{steps:,} steps make about {passes:,.0f} passes over the data, so the model may learn it by heart. "
                f"One pass is --steps {math.ceil(steps / passes)} at this --batch of {recipe.batch}."
            )
        if steps < recipe.warmup_steps:
            yield (
                f"The run ends inside its warm-up of {recipe.warmup_steps:,} steps, at "
                f"{steps / recipe.warmup_steps:.1%} of the learning rate. --warmup shortens it."
            )
        if recipe.last_learning_step and steps > recipe.last_learning_step:
            yield f"The learning rate reaches zero at step {recipe.last_learning_step:,}, so later steps learn nothing."

    def train(self, steps: int) -> Iterator[range]:
        """Trains up to step `steps`, and yields the steps of each stretch as it ends."""
        warm_at, next_save = self.step + _WARM_UP_STEPS, 0.0
        stream = self.recipe.batches(self.step + 1)
        turns = itertools.cycle((False, True))
        while self.step < steps:
            end = min(steps, warm_at if self.step < warm_at else self.step + _STEPS_BETWEEN_SYNCS)
            stretch, start = range(self.step + 1, end + 1), time.perf_counter()
            batches = list(itertools.islice(stream, len(stretch)))
            if self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            waited = time.perf_counter() - start
            uncaptured = self.uncaptured if stretch.start > warm_at and next(turns) else None
            for name, track in self.tracks.items():
                timed = uncaptured if uncaptured and name == "torchweld" else track
                with replaying(timed is track):
                    track.losses += self._train_stretch(timed, batches, stretch, stretch.start == warm_at + 1)
                timed.data_seconds += waited
            self._check_finite()
            if self.folder is not None and ranks.from_first(end == steps or time.perf_counter() > next_save):
                start = time.perf_counter()
                self._save(self.folder)
                next_save = time.perf_counter() + _TRAINING_PER_SAVING * (time.perf_counter() - start)
            yield stretch

    def _check_finite(self) -> None:
        """Before a save, so that the last checkpoint is kept. One overflow in 16 bits is no reason to stop."""
        if not any(map(math.isfinite, self.tracks["torchweld"].losses[-_STEPS_TO_DIVERGE:])):
            raise InputError(f"the loss is no longer finite at step {self.step:,}; start again with a lower --lr")

    def _train_stretch(self, track: Track, batches: list[Any], stretch: range, restarts_clock: bool) -> list[float]:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            others = torch.cuda.memory_allocated() - track.learner.resident_bytes()
        if restarts_clock:
            track.timed_units, track.timed_seconds, track.data_seconds = 0, 0.0, 0.0
        start = time.perf_counter()
        losses = ranks.averaged(torch.stack(list(map(track.learner.train_step, batches, stretch)))).tolist()
        track.timed_seconds += time.perf_counter() - start
        track.timed_units += self.recipe.units_per_step * len(batches)
        if on_gpu:
            track.peak_gpu_bytes = max(track.peak_gpu_bytes, torch.cuda.max_memory_allocated() - others)
        return losses

    def _save(self, folder: Path) -> None:
        tracks = {name: {**track.learner.state_dict(), "losses": track.losses} for name, track in self.tracks.items()}
        if ranks.rank() == 0:
            checkpoint.save(folder, {"settings": self._settings, "tracks": tracks})
