"""Compiles kernels side by side.

Code meets its kernels one at a time. So whoever can foresee them offers a rehearsal: a run of the same code on fake
tensors, in which a launch only starts a build. It takes place only if a kernel turns out to need compiling.
"""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

_MOST_THREADS = 16
_LOG = logging.getLogger("torchweld.builds")


class Build(NamedTuple):
    future: Future[None]
    compiles: bool  # It was not in Triton's cache.


class _State(threading.local):
    offer: Callable[[], None] | None = None
    is_rehearsing = False
    parsed: Callable[[], None] | None = None


STATE = _State()


@functools.cache
def pool() -> ThreadPoolExecutor:
    """Threads are enough, since most of a build is spent in LLVM and ptxas, without the GIL."""
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "torchweld-build")


def note_parsed() -> None:
    if STATE.parsed is not None:
        STATE.parsed()


def start(build: Callable[[], Any]) -> Build:
    """Starts a build on another thread, and returns once it has called `note_parsed`, or has ended.

    Triton's parser swaps the process's warning filters as it goes, so nothing else may run beside that part.
    """
    turn, was_parsed = threading.Event(), threading.Event()

    def parsed() -> None:
        was_parsed.set()
        turn.set()

    def run() -> None:
        STATE.parsed = parsed
        build()

    future = pool().submit(run)
    future.add_done_callback(lambda _: turn.set())
    turn.wait()
    return Build(future, was_parsed.is_set())


def wait_for(build: Build) -> None:
    if build.compiles and (rehearsal := STATE.offer) is not None:
        STATE.offer = None
        rehearse(rehearsal)
    build.future.exception()


@contextlib.contextmanager
def offering(rehearsal: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, the first kernel on this thread that is not in Triton's cache sets off the rehearsal."""
    outer, STATE.offer = STATE.offer, rehearsal
    try:
        yield
    finally:
        STATE.offer = outer


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """What a rehearsal does not reach is built when it is launched. A warning is said only once, so it must get out."""
    try:
        yield
    except Warning:
        raise
    except Exception:
        _LOG.debug("part of a rehearsal failed", exc_info=True)


def rehearse(rehearsal: Callable[[], None]) -> None:
    """Runs it on a new thread, which has none of the caller's modes, hooks or autograd state, and waits for it."""

    def run() -> None:
        STATE.is_rehearsing = True
        with may_fail():
            rehearsal()

    with ThreadPoolExecutor(1, "torchweld-rehearsal") as thread:
        thread.submit(run).result()
