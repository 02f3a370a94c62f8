"""Starts an agent on each host, over ssh where it is remote, and watches them."""

import contextlib
import dataclasses
import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from torchweld._launch import agent
from torchweld._launch.hosts import Hosts, LaunchError, read_variables

_AGENT = [sys.executable, "-P", agent.__file__]
_EXPORTED = ("NCCL", "PYTHON", "TORCHWELD")
_SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"]

Tasks = Mapping[str, tuple[Sequence[str], dict[str, str]]]  # For each host, a command and more variables.


class Program(NamedTuple):
    start: list[str]  # Up to where `--local_rank` goes.
    arguments: list[str]
    passes_rank: bool


def is_local(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


def exported_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_EXPORTED)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), variables.get("PYTHONPATH")]))
    for path in (Path.home() / ".deepspeed_env", Path(".deepspeed_env")):
        if path.exists():
            variables |= read_variables(path)
    return variables


@dataclasses.dataclass
class Cluster:
    hosts: Hosts
    variables: dict[str, str]
    ssh_options: list[str]

    @contextlib.contextmanager
    def _agents(
        self,
        tasks: Tasks,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> Iterator[dict[str, subprocess.Popen[bytes]]]:
        """On the way out, whatever still runs is ended and awaited."""
        started: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for host, (command, variables) in tasks.items():
                reach = _AGENT if is_local(host) else [*_SSH, *self.ssh_options, "--", host, shlex.join(_AGENT)]
                try:  # In a session of its own, Ctrl-C reaches only the launcher, which can then wait for the end.
                    process = subprocess.Popen(
                        reach, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True
                    )
                except OSError as error:
                    raise LaunchError(f"cannot run {reach[0]} to reach {host}: {error.strerror}") from None
                started[host] = process
                task = {"command": command, "folder": os.getcwd(), "variables": self.variables | variables}
                assert process.stdin is not None
                with contextlib.suppress(BrokenPipeError):  # Its exit code will tell.
                    process.stdin.write(json.dumps(task).encode() + b"\n")
                    process.stdin.flush()
            yield started
        finally:
            for process in started.values():
                assert process.stdin is not None
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.close()
            for process in started.values():
                try:
                    process.wait(agent.GRACE_SECONDS + 5)
                except subprocess.TimeoutExpired:
                    process.kill()

    def _first_address(self) -> str:
        """A name in a hostfile may be an alias that only ssh knows."""
        if len(self.hosts) == 1:
            return "127.0.0.1"
        host = next(iter(self.hosts))
        with self._agents({host: (["hostname", "-I"], {})}, subprocess.PIPE) as agents:
            output = agents[host].stdout
            assert output is not None
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]  # After a login's greeting.
            if agents[host].wait() or not last_line:
                raise LaunchError(
                    f"cannot ask {host} for its address; check that ssh reaches it, or give --master_addr"
                )
        return last_line.split()[0]

    def train(self, program: Program, address: str, port: int) -> dict[str, int]:
        """Runs torchrun on every host. Returns the first host that failed with its exit code, or nothing."""
        address, tasks = address or self._first_address(), {}
        for node, (host, slots) in enumerate(self.hosts.items()):
            torchrun = [
                sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(self.hosts)}", f"--node-rank={node}",
                f"--nproc-per-node={len(slots)}", f"--master-addr={address}", f"--master-port={port}", "--no-python",
            ]  # fmt: skip
            variables = {agent.WORKER_VARIABLE: json.dumps(program), "CUDA_VISIBLE_DEVICES": _devices(host, slots)}
            tasks[host] = [*torchrun, *_AGENT, "worker"], variables
        with ThreadPoolExecutor(len(tasks)) as waiters, self._agents(tasks) as agents:
            waits = {waiters.submit(process.wait): host for host, process in agents.items()}
            return next(({waits[wait]: wait.result()} for wait in as_completed(waits) if wait.result()), {})

    def run_everywhere(self, command: Sequence[str]) -> dict[str, int]:
        """Once on every host, each to its end, with the host's name before each line. Returns those that failed."""

        def relay(host: str, process: subprocess.Popen[bytes]) -> int:
            for line in process.stdout or ():
                sys.stdout.buffer.write(f"{host}: ".encode() + line.removesuffix(b"\n") + b"\n")
                sys.stdout.buffer.flush()
            return process.wait()

        tasks: Tasks = {host: (command, {}) for host in self.hosts}
        with (
            ThreadPoolExecutor(len(tasks)) as relays,
            self._agents(tasks, subprocess.PIPE, subprocess.STDOUT) as agents,
        ):
            codes = zip(agents, relays.map(relay, agents, agents.values()), strict=True)
            return {host: code for host, code in codes if code}


def _devices(host: str, slots: list[int]) -> str:
    """On this machine, slots count through the GPUs that the launcher itself was given."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if is_local(host) else None
    if visible is None:
        return ",".join(map(str, slots))
    devices = visible.split(",")
    return ",".join(devices[slot] for slot in slots if slot < len(devices))
