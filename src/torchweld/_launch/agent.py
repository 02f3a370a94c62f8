"""Runs on each host, as a script, so that it needs no import of torch.

With no argument it reads one line of JSON, runs that command, and ends it when its own input closes. So the command
ends however the launcher or the connection does, and no shell ever sees an argument. As `worker`, torchrun starts it
to become the user's program, whose arguments torchrun would otherwise parse and expand.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from typing import NoReturn

WORKER_VARIABLE = "_TORCHWELD_WORKER"
GRACE_SECONDS = 40  # Torchrun gives its workers 30 before it kills them.
_PR_SET_PDEATHSIG = 1


def _end_with_parent(signal_number: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def _become_worker() -> NoReturn:
    _end_with_parent(signal.SIGKILL)
    program, arguments, passes_rank = json.loads(os.environ.pop(WORKER_VARIABLE))
    os.environ.update(
        LOCAL_SIZE=os.environ["LOCAL_WORLD_SIZE"],
        CROSS_RANK=os.environ["GROUP_RANK"],
        CROSS_SIZE=os.environ["GROUP_WORLD_SIZE"],
    )
    rank = [f"--local_rank={os.environ['LOCAL_RANK']}"] if passes_rank else []
    os.execvp(program[0], [*program, *rank, *arguments])


def _stop_at_end_of_input(process: subprocess.Popen[bytes]) -> None:
    while os.read(0, 4096):
        pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        threading.Event().wait(GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)


def _supervise() -> int:
    task = json.loads(sys.stdin.buffer.readline())
    process = subprocess.Popen(
        task["command"], cwd=task["folder"], env=os.environ | task["variables"], stdin=subprocess.DEVNULL,
        start_new_session=True, preexec_fn=lambda: _end_with_parent(signal.SIGTERM),
    )  # fmt: skip
    threading.Thread(target=_stop_at_end_of_input, args=(process,), daemon=True).start()
    code = process.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    try:
        sys.exit(_become_worker() if sys.argv[1:] == ["worker"] else _supervise())
    except OSError as error:
        print(f"error: {error.filename or 'the program'}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
