"""A training run: ours, and on request its plain-torch twin, taking turns on the same batches."""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from torchweld._recipes import checkpoint
from torchweld._recipes.bert import SIZES, Learner
from torchweld._recipes.text import Corpus, sample_batch

_STEPS_BETWEEN_SYNCS = 10
_WARM_UP_STEPS = 2  # They compile kernels, so they are left out of the speed.
_HELD_OUT_BATCHES = 16
_TRAINING_PER_SAVING = 20  # A checkpoint is written whenever that keeps saving to this fraction of the time.


@dataclasses.dataclass
class Track:
    """One learner and what has been measured of it."""

    learner: Learner
    losses: list[float] = dataclasses.field(default_factory=list)
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    peak_gpu_bytes: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.timed_tokens / self.timed_seconds if self.timed_seconds else 0.0


class Run:
    def __init__(self, corpus: Corpus, size: str, baseline: bool, folder: Path | None) -> None:
        self.corpus, self.size, self.folder, self.device = corpus, SIZES[size], folder, corpus.train.device
        self._settings = {"--data": corpus.digest, "--size": size, "--baseline": baseline}
        saved = None if folder is None else checkpoint.load(folder, self._settings)
        self.tracks = {"torchweld": Track(Learner(self.size, True, self.device))}
        if baseline:
            twin = self.tracks["baseline"] = Track(Learner(self.size, False, self.device))
            twin.learner.model.load_state_dict(self.tracks["torchweld"].learner.model.state_dict())
        for name, state in (saved["tracks"] if saved else {}).items():
            track = self.tracks[name]
            track.learner.model.load_state_dict(state["model"])
            track.learner.optimizer.load_state_dict(state["optimizer"])
            track.losses = state["losses"]

    @property
    def step(self) -> int:
        return len(self.tracks["torchweld"].losses)

    def train(self, steps: int) -> Iterator[range]:
        """Trains up to step `steps`, and yields the steps of each stretch as it ends."""
        warm_at, next_save = self.step + _WARM_UP_STEPS, 0.0
        while self.step < steps:
            end = min(steps, warm_at if self.step < warm_at else self.step + _STEPS_BETWEEN_SYNCS)
            stretch = range(self.step + 1, end + 1)
            for track in self.tracks.values():
                self._train_stretch(track, stretch, restarts_clock=stretch.start == warm_at + 1)
            if self.folder is not None and (end == steps or time.perf_counter() > next_save):
                start = time.perf_counter()
                self._save(self.folder)
                next_save = time.perf_counter() + _TRAINING_PER_SAVING * (time.perf_counter() - start)
            yield stretch

    def held_out_loss(self, track: Track) -> float:
        shape = self.size.batch, self.size.length
        return track.learner.evaluate(
            [sample_batch(self.corpus.held_out, *shape, seed) for seed in range(_HELD_OUT_BATCHES)]
        )

    def _train_stretch(self, track: Track, stretch: range, restarts_clock: bool) -> None:
        batches = [sample_batch(self.corpus.train, self.size.batch, self.size.length, step) for step in stretch]
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            others = torch.cuda.memory_allocated() - track.learner.resident_bytes()
        if restarts_clock:
            track.timed_tokens, track.timed_seconds = 0, 0.0
        start = time.perf_counter()
        track.losses += torch.stack(list(map(track.learner.train_step, batches, stretch))).tolist()
        track.timed_seconds += time.perf_counter() - start
        track.timed_tokens += sum(batch.tokens.numel() for batch in batches)
        if on_gpu:
            track.peak_gpu_bytes = max(track.peak_gpu_bytes, torch.cuda.max_memory_allocated() - others)

    def _save(self, folder: Path) -> None:
        tracks = {
            name: {
                "model": track.learner.model.state_dict(),
                "optimizer": track.learner.optimizer.state_dict(),
                "losses": track.losses,
            }
            for name, track in self.tracks.items()
        }
        checkpoint.save(folder, {"settings": self._settings, "tracks": tracks})
