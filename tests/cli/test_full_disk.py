"""A full disk or a full memory gives one line, and leaves every file as it was."""

import contextlib
from pathlib import Path

import pytest
import torch
from command_support import assert_one_line_error, invoke
from support import ROOT

import torchweld

resource = pytest.importorskip("resource")
TRAIN = "train", "dlrm", "--size", "tiny", "--batch", 64, "--table-rows", 8


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextlib.contextmanager
def room_for(size):
    """A write past that many bytes of a file fails, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [100, 50_000])
def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(room):
    assert invoke(*TRAIN, "--checkpoint", "saved", "--steps", 2).exit_code == 0
    before = files()
    with room_for(room):
        result = invoke(*TRAIN, "--checkpoint", "saved", "--steps", 4)
    assert_one_line_error(result, "cannot write saved/checkpoint.pt: File too large")
    assert files() == before


def test_metrics_that_do_not_fit_are_named():
    invoke(*TRAIN, "--steps", 2)  # A GPU writes its kernels now.
    with room_for(10):
        result = invoke(*TRAIN, "--metrics", "log.jsonl", "--steps", 2)
    assert_one_line_error(result, "cannot write log.jsonl: File too large")


def test_a_chart_that_does_not_fit_leaves_the_old_one():
    pytest.importorskip("matplotlib.pyplot")
    Path("chart.svg").write_text("old")
    with room_for(100):
        result = invoke("chart", next((ROOT / "benchmarks").rglob("*.json")), "chart.svg")
    assert_one_line_error(result, "File too large: 'chart.svg'")
    assert files() == {Path("chart.svg"): b"old"}


def test_a_profile_that_does_not_fit_leaves_the_old_one():
    Path("step.csv").write_text("old")
    with pytest.raises(OSError, match=r"step\.csv"), room_for(20), torchweld.profile(csv="step.csv"):
        torch.ones(3).sin()
    assert files() == {Path("step.csv"): b"old"}


def test_running_out_of_memory_is_one_line_and_not_a_damaged_checkpoint(monkeypatch):
    assert_one_line_error(invoke("train", "dlrm", "--size", "tiny", "--table-rows", 2**40), "memory; try a smaller")
    assert invoke(*TRAIN, "--checkpoint", "saved", "--steps", 1).exit_code == 0
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**50))
    assert_one_line_error(invoke(*TRAIN, "--checkpoint", "saved"), "the machine is out of memory")
