"""Runs a Python file in this process as `python file` would, under a profile."""

import os
import signal
import sys
import time
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torchweld._profile.api import STEP_END, profile
from torchweld._profile.events import Call

DEFAULT_STEPS = 10


class _Enough(BaseException):
    """Ends the script, past its `except Exception`."""


class ScriptProfile(profile):
    """Shows its tables as soon as the recording ends. Unless `skip` is given, they leave out the first step."""

    def __init__(
        self, show: Callable[[str], None], top: int, skip: int | None, steps: int | None, **files: Any
    ) -> None:
        self._drops_first, self._ends_script = skip is None, steps is not None
        super().__init__(skip=skip or 0, steps=(steps or DEFAULT_STEPS) + self._drops_first, **files)
        self._show, self._top = show, top
        self._process, self._devices = os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
        self.failure: OSError | None = None

    def _start(self) -> None:
        self._devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        super()._start()

    def _on_step(self) -> None:
        super()._on_step()
        if self._report is not None and self._ends_script:
            raise _Enough

    def _window(self, calls: list[Call]) -> tuple[int, int]:
        ends = [call.end for call in calls if call.name == STEP_END]
        if not self._drops_first or len(ends) < 2:
            return super()._window(calls)
        self._notes.append("All up to the end of the first step is left out, as warm-up.")
        return ends[0], len(ends) - 1

    def _finish(self) -> None:
        if self._report is not None or os.getpid() != self._process:
            return
        if os.environ.get("CUDA_VISIBLE_DEVICES") != self._devices:
            self._notes.append("The script set CUDA_VISIBLE_DEVICES too late. Set it outside, or give --skip 1.")
        try:
            super()._finish()
        except OSError as error:
            self.failure = error
        self._show(self._render(self._top))


class _Signals:
    """`timeout` and launchers deliver a signal twice, and the second would cut the report short."""

    def __init__(self) -> None:
        self._deaf_until = 0.0

    def __call__(self, number: int, _frame: object) -> None:
        if time.monotonic() >= self._deaf_until:
            self._deaf_until = time.monotonic() + 1
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def run_script(script: Path, source: bytes, arguments: Sequence[str], recording: AbstractContextManager[Any]) -> Any:
    """Returns what the script would have given to `sys.exit`."""
    main = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    handler = _Signals()
    handlers = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.argv, sys.modules["__main__"] = [str(script), *arguments], main
    sys.path[: not sys.flags.safe_path] = [str(script.resolve().parent)]
    try:
        with recording:
            return _execute(source, main)
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = before
        for number, old in handlers.items():
            signal.signal(number, old)


def _execute(source: bytes, main: types.ModuleType) -> Any:
    try:
        exec(compile(source, str(main.__file__), "exec"), vars(main))
    except _Enough:
        pass
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        traceback = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
