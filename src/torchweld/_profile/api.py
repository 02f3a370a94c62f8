"""`torchweld.profile`."""

import contextlib
import os
import time
from typing import Any, Self

import torch

from torchweld._profile import files, report
from torchweld._profile.advice import Adviser
from torchweld._profile.attribution import attribute
from torchweld._profile.events import Call, read_calls
from torchweld._profile.marks import Marks, Range
from torchweld._profile.steps import Steps

STEP_END = "End of step"


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def _drain() -> None:
    if torch.cuda.is_initialized():
        with contextlib.suppress(
            RuntimeError
        ):  # After a kernel's failure, what came before it is still worth a report.
            torch.cuda.synchronize()


class profile:
    """Records a `with` block, and charges its time, bytes and FLOPs to modules and ops. Print it for the tables.

    With no GPU work, the times are the CPU's. The files are written when the recording ends, even by an exception.

    Args:
        skip: Start recording after this many optimizer steps.
        steps: Stop recording after this many more. The block runs on.
        csv: A file for `rows`.
        trace: A file for a Chrome trace, gzipped if its name ends in `.gz`.
    """

    def __init__(
        self,
        *,
        skip: int = 0,
        steps: int | None = None,
        csv: str | os.PathLike[str] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        _check_count("skip", skip, 0)
        _check_count("steps", 1 if steps is None else steps, 1)
        self._csv, self._trace = files.writable("CSV", csv), files.writable("trace", trace)
        if self._csv and self._trace and self._csv.resolve() == self._trace.resolve():
            raise ValueError(f"the CSV and the trace need a file each, got {csv} for both")
        self._skip, self._steps, self._taken = skip, steps, 0
        self._marks, self._watcher, self._entered = Marks(), Steps(self._on_step), False
        self._patches, self._kernel_marks = contextlib.ExitStack(), contextlib.ExitStack()
        self._results: Any = None
        self._profiler: Any = None
        self._report: report.Report | None = None
        self._last_step_began, self._notes = 0.0, list[str]()
        self._unrecorded_ns: float | None = None

    @property
    def rows(self) -> list[report.Row]:
        """Named tuples with the CSV's columns, one for each module, op and phase, the costliest first."""
        return self._finished().rows

    def __str__(self) -> str:
        return self._render(15) if self._report else repr(self)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a profile records once; make a new one")
        self._refuse_other_profiler()
        self._entered = True
        with contextlib.ExitStack() as patches:
            patches.enter_context(self._marks.on_modules())
            patches.enter_context(self._watcher.watching())
            patches.push(self._kernel_marks)
            if self._skip == 0:
                self._start()
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._patches:
            self._finish()

    def _finished(self) -> report.Report:
        if self._report is None:
            raise RuntimeError("the profile has no results until its recording has ended")
        return self._report

    def _render(self, top: int) -> str:
        from torchweld._profile.text import render

        return render(self._finished(), top)

    @staticmethod
    def _refuse_other_profiler() -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("torch's profiler is already running, and only one can; turn the other off")

    def _on_step(self) -> None:
        if not self._marks.wanted:
            return
        self._taken += 1
        if self._profiler is not None:
            with Range(STEP_END):
                pass
            if self._taken - self._skip == self._steps:
                self._finish()
        elif self._taken == self._skip - 1:
            _drain()
            self._last_step_began = time.perf_counter()
        elif self._taken == self._skip:
            _drain()
            if self._last_step_began:
                taken = 1e3 * (time.perf_counter() - self._last_step_began)
                self._unrecorded_ns = 1e6 * taken
                self._notes.append(f"Recording slows the host. The last step before it took {taken:,.1f} ms.")
            self._start()

    def _start(self) -> None:
        self._refuse_other_profiler()
        self._kernel_marks.enter_context(self._marks.on_kernels())
        device = "cuda" if torch.cuda.is_available() else None
        if device is None:  # Or the profiler's library logs the lack of a GPU as an error.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        profiler = torch.autograd.profiler.profile(use_device=device, use_kineto=True, record_shapes=True)
        self._profiler = profiler.__enter__()

    def _stop(self) -> None:
        profiler, self._profiler, self._marks.wanted = self._profiler, None, False
        self._kernel_marks.close()
        if profiler is None:
            self._notes = [f"Recording was to start after {self._skip} optimizer steps, and there were {self._taken}."]
        elif not torch.autograd._profiler_enabled():
            self._notes = ["The program ran torch's profiler itself, which ended this recording. Turn that off."]
        else:
            _drain()
            profiler.use_device = None  # Or it would synchronize again, and raise what `_drain` let pass.
            profiler.__exit__(None, None, None)
            self._results = profiler.kineto_results

    def _window(self, calls: list[Call]) -> tuple[int, int]:
        """The time from which calls count, and the steps since."""
        return 0, max(self._taken - self._skip, 0)

    def _finish(self) -> None:
        """If Ctrl-C cuts this short inside the block, the block's end does it again."""
        if self._report is not None:
            return
        if self._marks.wanted:
            self._stop()
        calls = [] if self._results is None else read_calls(self._results)
        since, steps = self._window(calls)
        calls = [call for call in calls if call.name != STEP_END]
        totals, prospects = attribute(calls, self._marks, self._watcher.our_optimizers, since), self._marks.prospects
        built = report.build(totals, steps, Adviser(totals, prospects, steps, self._unrecorded_ns))
        prospects.forget()
        built.notes += self._notes
        results, self._results, self._report = self._results, None, built
        if self._csv:
            files.write_csv(self.rows, self._csv)
        if self._trace and results is not None:
            files.write_trace(results, self._trace)
