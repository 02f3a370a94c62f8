"""The `torchweld` command."""

import json
import subprocess
import sys
import time

import pytest
import torch
from command_support import assert_one_line_error, invoke
from support import DEVICE, run_python, user_environment

from torchweld import __version__

TEXT = "".join(f"Line {index}: the quick brown fox says héllo.\n" for index in range(60))


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")


def train(steps, *options, data="text.txt"):
    result = invoke(
        "train", "bert", "--size", "tiny", "--data", data, "--steps", steps, "--metrics", "log.jsonl", *options
    )
    assert result.exit_code == 0, result.output
    with open("log.jsonl", encoding="utf-8") as log:
        return result.output, [json.loads(line) for line in log]


def test_both_models_learn_together():
    output, records = train(40, "--baseline")
    assert [record["step"] for record in records] == list(range(1, 41))
    assert records[-1]["loss"] < records[0]["loss"] - 1.5
    assert [record["loss"] for record in records] == pytest.approx(
        [record["baseline_loss"] for record in records], abs=0.03
    )
    assert all(words in output for words in ("held-out loss", "tokens/s", "peak memory", "speed-up"))
    assert ("the reference path" in output) == (DEVICE.type == "cpu")


def test_the_default_text_is_pythons_manual():
    result = invoke("train", "bert", "--size", "tiny", "--steps", 1)
    assert result.exit_code == 0
    assert "held-out loss" in result.output


def test_a_file_as_windows_saves_it_gives_the_same_losses(tmp_path):
    (tmp_path / "[bold]notes.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n")
    assert train(1, data="[bold]notes.txt")[1] == train(1)[1]


def test_a_killed_run_resumes_and_equals_an_unbroken_one(tmp_path):
    command = [sys.executable, "-m", "torchweld", "train", "bert", "--size", "tiny", "--data", "text.txt"]
    threads = user_environment(OMP_NUM_THREADS="1")
    with subprocess.Popen([*command, "--steps", "100000", "--checkpoint", "saved"], env=threads) as process:
        while not (tmp_path / "saved" / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    steps = len(torch.load("saved/checkpoint.pt")["tracks"]["torchweld"]["losses"]) + 5
    output, resumed = train(steps, "--checkpoint", "saved")
    assert f"Resuming after step {steps - 5}" in output
    expected = [record["loss"] for record in train(steps)[1]]
    # On a GPU, torch's attention and embedding gradients are summed in no fixed order.
    assert [record["loss"] for record in resumed] == pytest.approx(expected, abs=0.0 if DEVICE.type == "cpu" else 0.01)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"short", "only 5 bytes"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "utf-16"],
)
def test_unusable_data_gets_one_line(contents, message, tmp_path):
    if contents is not None:
        (tmp_path / "bad.txt").write_bytes(contents)
    assert_one_line_error(invoke("train", "bert", "--data", "bad.txt"), message)


def test_data_past_the_limit_is_refused(tmp_path):
    with open("huge.txt", "wb") as file:
        file.truncate(2**30 + 1)
    assert_one_line_error(invoke("train", "bert", "--data", "huge.txt"), "limit of 1 GiB")


def test_nothing_is_overwritten_by_mistake(tmp_path):
    train(1, "--checkpoint", "saved")
    start = "train", "bert", "--size", "tiny"
    assert_one_line_error(invoke(*start, "--data", "text.txt", "--metrics", "text.txt"), "would overwrite")
    assert_one_line_error(invoke(*start, "--checkpoint", "saved"), "another --data")
    assert_one_line_error(invoke(*start, "--checkpoint", "text.txt"), "cannot write text.txt")
    path = tmp_path / "saved" / "checkpoint.pt"
    path.write_bytes(damaged := path.read_bytes()[:5000])
    assert_one_line_error(invoke(*start, "--checkpoint", "saved"), "is damaged")
    assert path.read_bytes() == damaged
    assert (tmp_path / "text.txt").read_text(encoding="utf-8") == TEXT


def test_the_version_is_shown():
    assert invoke("--version").output == f"torchweld {__version__}\n"


def test_doctor_reports_the_backend_and_checks_an_op():
    result = invoke("doctor")
    assert result.exit_code == 0
    assert ("the kernels" in result.output) == (DEVICE.type == "cuda")
    assert "is right" in result.output


@pytest.mark.kernels
@pytest.mark.host
def test_doctor_names_the_cure_for_a_missing_compiler():
    assert "Install gcc or clang" in run_python("-m", "torchweld", "doctor", CC="no-such-compiler").stdout


def test_bench_lists_its_cases_and_refuses_others():
    assert "layernorm-4k" in invoke("bench", "--list").output
    assert_one_line_error(invoke("bench", "layernorm-5k"), "no case is named 'layernorm-5k'")
    assert_one_line_error(invoke("sweep", "layernorm"), "no case is named 'layernorm'; the cases are layer_norm")
    assert_one_line_error(invoke("bench", "--json", "missing/out.json"), "cannot write")
    if DEVICE.type == "cpu":
        assert_one_line_error(invoke("bench", "adamw"), "needs a GPU")


@pytest.mark.gpu
def test_bench_writes_its_report(tmp_path):
    assert invoke("bench", "dropout", "--json", "report.json").exit_code == 0
    entry = json.loads((tmp_path / "report.json").read_text())["cases"]["dropout"]
    assert set(entry["us"]) == {"torchweld", "eager", "compile", "floor"}


@pytest.mark.gpu
def test_sweep_writes_its_report(tmp_path):
    assert invoke("sweep", "rotary", "--json", "report.json").exit_code == 0
    times = json.loads((tmp_path / "report.json").read_text())["cases"]["rotary"]["us"]
    assert set(times["1 x 1 x 32 x 128"]) == {"torchweld", "eager"}


ENDLESS = """
import sys, torch, torchweld
layer = torchweld.nn.LayerNorm(int(sys.argv[1]), device=sys.argv[2])
optimizer = torchweld.optim.SGD(layer.parameters())
while True:
    layer(torch.randn(4, int(sys.argv[1]), device=sys.argv[2])).sum().backward()
    print("stepping")
    optimizer.step()
"""


@pytest.mark.kernels
def test_warm_ends_a_script_after_its_steps(tmp_path, monkeypatch):
    (tmp_path / "endless.py").write_text(ENDLESS)
    assert_one_line_error(invoke("warm", "missing.py"), "cannot read the script")
    if DEVICE.type == "cpu":
        assert_one_line_error(invoke("warm", "endless.py"), "needs a GPU")
        monkeypatch.setattr("torchweld._cli.warm.require_kernels", lambda: None)
    result = invoke("warm", "--steps", 3, "endless.py", 24, DEVICE)
    assert (result.exit_code, result.output.count("stepping")) == (0, 3)


@pytest.mark.gpu
def test_a_warmed_cache_leaves_nothing_to_compile(tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    command, cache = ("-m", "torchweld", "warm", "endless.py", 24, DEVICE), tmp_path / "cache"
    assert "compiled kernels" in run_python(*command, TRITON_CACHE_DIR=str(cache)).stdout
    built = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    assert run_python(*command, TRITON_CACHE_DIR=str(cache)).returncode == 0
    assert built == {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
