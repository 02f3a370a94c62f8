"""`torchweld train sparse-lm`."""

import json

import pytest
from command_support import assert_one_line_error, invoke
from support import DEVICE


@pytest.mark.parametrize(("model", "other"), [("transformer", "lstm"), ("lstm", "transformer")])
def test_it_learns_with_its_dense_twin_and_resumes(model, other, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("the quick brown fox says héllo.\n" * 60, encoding="utf-8")
    command = "train", "sparse-lm", "--size", "tiny", "--data", "text.txt", "--baseline", "--checkpoint", "saved"
    for steps in (4, 18):
        result = invoke(*command, "--model", model, "--steps", steps, "--metrics", "log.jsonl")
        assert result.exit_code == 0, result.output
    assert "Resuming after step 4" in result.output
    records = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    ours, twin = ([record[key] for record in records] for key in ("loss", "baseline_loss"))
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(twin, abs=1e-3 if DEVICE.type == "cpu" else 0.05)
    assert_one_line_error(invoke(*command, "--model", other), "another --model")
