"""A full disk or a full memory gives one line, and leaves every file as it was."""

import errno
import io
from pathlib import Path
from unittest import mock

import pytest
import torch
from command_support import assert_one_line_error, invoke
from support import ROOT

import torchweld

TRAIN = "train", "dlrm", "--size", "tiny", "--batch", 64, "--table-rows", 8


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def room_for(size):
    """The disk is full once a file in the test's folder has that many bytes."""

    class Cramped(io.FileIO):
        def write(self, data):
            if self.tell() >= size:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(bytes(data)[: size - self.tell()])

    def open_cramped(path, mode="r", buffering=-1, *args, **kwargs):
        if mode != "wb" or not path.resolve().is_relative_to(Path.cwd()):
            return ordinary(path, mode, buffering, *args, **kwargs)
        return io.BufferedWriter(Cramped(path, "w")) if buffering else Cramped(path, "w")

    ordinary = Path.open
    return mock.patch.object(Path, "open", open_cramped)


@pytest.mark.parametrize("room", [100, 50_000])
def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(room):
    assert invoke(*TRAIN, "--checkpoint", "saved", "--steps", 2).exit_code == 0
    before = files()
    with room_for(room):
        result = invoke(*TRAIN, "--checkpoint", "saved", "--steps", 4)
    assert_one_line_error(result, "cannot write saved/checkpoint.pt: No space left on device")
    assert files() == before


def test_metrics_that_do_not_fit_are_named():
    with room_for(10):
        result = invoke(*TRAIN, "--metrics", "log.jsonl", "--steps", 2)
    assert_one_line_error(result, "cannot write log.jsonl: No space left on device")


def test_a_chart_that_does_not_fit_leaves_the_old_one():
    pytest.importorskip("matplotlib")
    Path("chart.svg").write_text("old")
    with room_for(100):
        result = invoke("chart", next((ROOT / "benchmarks").rglob("*.json")), "chart.svg")
    assert_one_line_error(result, "No space left on device: 'chart.svg'")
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
