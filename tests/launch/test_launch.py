"""`torchweld launch` against a real sshd on loopback, under two names."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from command_support import invoke
from support import DEVICE, user_environment

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or SSHD is None, reason="needs Linux and OpenSSH's server"),
    pytest.mark.xdist_group("launch"),
]
WORKER = """
import json, os, pathlib, sys, time
record = {"arguments": sys.argv[1:], "pid": os.getpid(), **os.environ}
pathlib.Path(f"draft{os.environ['RANK']}").write_text(json.dumps(record))
os.rename(f"draft{os.environ['RANK']}", f"rank{os.environ['RANK']}.json")
if "--wait" in sys.argv:
    time.sleep(600)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture(scope="module")
def ssh_config(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host down\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
    )
    if os.geteuid() == 0:  # As root, sshd wants the folder that its service would have made.
        os.makedirs("/run/sshd", exist_ok=True)
    log = folder / "log"
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
        wait_for(lambda: log.exists() and "listening" in log.read_text(), server)
        yield folder / "config"
        server.terminate()


@pytest.fixture
def options(ssh_config, tmp_path, monkeypatch):
    """In a folder whose name needs quoting. Its `hostname` program keeps the job on loopback."""
    folder = tmp_path / "a job's $folder"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("hostfile").write_text("first slots=2\nsecond slots=1\n")
    Path("worker.py").write_text(WORKER)
    (tmp_path / "hostname").write_text("#!/bin/sh\necho 127.0.0.1 ::1\n")
    (tmp_path / "hostname").chmod(0o755)
    (tmp_path / ".deepspeed_env").write_text(
        f"PATH={tmp_path}:{os.environ['PATH']}\nGLOO_SOCKET_IFNAME=lo\nWHERE=home\n"
    )
    return ["launch", "-H", "hostfile", "--ssh_config", str(ssh_config), "--master_port", str(free_port())]


@pytest.fixture
def start(options):
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "torchweld", *options, *arguments]
        started.append(subprocess.Popen(command, env=user_environment(OMP_NUM_THREADS="1")))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def records():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]


@pytest.mark.host
def test_workers_get_their_ranks_and_the_arguments_as_typed(options, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("UNRELATED", "1")
    Path(".deepspeed_env").write_text("WHERE=here; $HOME")
    typed = ["--help", "", "two words", "$HOME `x` $$ ${local_rank}", 'it\'s "so"', "*", "--", "--n", "-H", "é\n"]
    assert invoke(*options, "worker.py", *typed).exit_code == 0
    found = records()
    assert [record["arguments"] for record in found] == [[f"--local_rank={rank}", *typed] for rank in (0, 1, 0)]
    names = "RANK", "WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "CUDA_VISIBLE_DEVICES"
    assert [" ".join(record[name] for name in names) for record in found] == ["0 3 2 0 0,1", "1 3 2 0 0,1", "2 3 1 1 0"]
    for record in found:
        assert (record["WHERE"], record["NCCL_DEBUG"], record["MASTER_ADDR"]) == ("here; $HOME", "WARN", "127.0.0.1")
        assert "SSH_CONNECTION" in record
        assert "UNRELATED" not in record


@pytest.mark.parametrize(
    ("number", "code"), [pytest.param(signal.SIGINT, 130, marks=pytest.mark.full), (signal.SIGKILL, -9)]
)
@pytest.mark.host
def test_every_worker_ends_with_the_launcher(start, number, code):
    Path("hostfile").write_text("localhost slots=1\nsecond slots=1\n")
    launcher = start("--no_local_rank", "worker.py", "--wait")
    wait_for(lambda: len(records()) == 2, launcher)
    assert [record["arguments"] for record in records()] == [["--wait"]] * 2
    launcher.send_signal(number)
    assert launcher.wait(120) == code
    if number == signal.SIGKILL:
        wait_for(lambda: not any(is_alive(record["pid"]) for record in records()))
    assert not any(is_alive(record["pid"]) for record in records())


@pytest.mark.host
def test_one_command_on_every_host(options):
    result = invoke(*options, "--each_host", "printf", "%s|", "a b", "$HOME;")
    assert sorted(result.stdout.splitlines()) == ["first: a b|$HOME;|", "second: a b|$HOME;|"]
    Path("hostfile").write_text("first slots=1\ndown slots=1\n")
    result = invoke(*options, "--each_host", "absent-program")
    assert result.exit_code == 255
    assert "first: error: absent-program: No such file" in result.stdout
    assert result.stderr.splitlines() == [
        "error: first ended with exit code 127",
        "error: down ended with exit code 255",
    ]


def losses(path):
    return [json.loads(line)["loss"] for line in Path(path).read_text().split("\n")[:-1]]


def workers_here():
    """The processes of this test's job that have a rank."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "cwd").resolve() == Path.cwd() and b"\0--local_rank=" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def assert_as_in_one_process(path, recipe, steps):
    assert invoke("train", recipe, "--size", "tiny", "--metrics", "alone.jsonl", "--steps", steps).exit_code == 0
    # On a GPU the recipes train in 16 bits, whose rounding depends on the split.
    assert losses(path) == pytest.approx(losses("alone.jsonl"), rel=0.05 if DEVICE.type == "cuda" else 1e-3)


@pytest.mark.full
def test_a_killed_job_resumes_at_another_world_size(start, monkeypatch):
    """It starts on three ranks, which split the batch unevenly, and ends on two under torchrun."""
    train = ["train", "dlrm", "--size", "tiny", "--checkpoint", "saved", "--metrics"]
    launcher = start("--module", "torchweld", *train, "killed.jsonl", "--steps", "100000")
    wait_for(lambda: Path("saved/checkpoint.pt").exists() and len(losses("killed.jsonl")) > 2, launcher)
    workers = workers_here()
    assert len(workers) == 3
    os.kill(workers[-1], signal.SIGKILL)
    assert launcher.wait(120) == 1
    assert not any(map(is_alive, workers))

    steps = str(len(losses("killed.jsonl")) + 14)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [*torchrun, "-m", "torchweld", *train, "resumed.jsonl", "--steps", steps]
    result = subprocess.run(
        command, env=user_environment(GLOO_SOCKET_IFNAME="lo"), capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Resuming after step") == result.stdout.count("in 2 ranks") == 1

    monkeypatch.delenv("TORCHWELD_BACKEND")
    assert_as_in_one_process("resumed.jsonl", "dlrm", steps)


@pytest.mark.full
def test_bert_and_its_twin_on_three_ranks(options, monkeypatch):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    train = ["train", "bert", "--size", "tiny", "--baseline", "--steps", 6, "--metrics", "ranks.jsonl"]
    Path("hostfile").write_text("localhost slots=3")
    assert invoke(*options, "--module", "torchweld", *train).exit_code == 0
    assert_as_in_one_process("ranks.jsonl", "bert", 6)
