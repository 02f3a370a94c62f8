"""The options that every recipe takes, what it warns of, and `torchweld predict`."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from click_support import NAMES, ROWS, losses, run, text_of, write_split_binary
from command_support import assert_one_line_error, invoke

from torchweld._recipes.dlrm import DlrmRecipe
from torchweld._recipes.recipe import Options
from torchweld._recipes.training import Track

pytest.importorskip("pyarrow")


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    Path("day_0").write_text(text_of(ROWS))
    Path("text.txt").write_text("abcdefg\n" * 60)


def train(recipe, *options):
    result = invoke("train", *recipe.split(), "--size", "tiny", "--metrics", "log.jsonl", *options)
    assert result.exit_code == 0, result.output
    return result.output, [json.loads(line)["loss"] for line in Path("log.jsonl").read_text().splitlines()]


def held_out_loss(output):
    return float(re.search(r"torchweld(?: +[\d.]+){2} +([\d.]+)", output)[1])


def predict(data, output="out"):
    return invoke("predict", "--checkpoint", "saved", "--data", data, "--output", output)


@pytest.mark.parametrize("recipe", ["bert", "dlrm", "sparse-lm --model lstm"])
def test_the_rate_and_the_batch_take_effect_and_are_remembered(recipe):
    start = recipe, "--steps", 2, "--batch", 2
    _, slow = train(*start, "--lr", 0.01, "--warmup", 10)
    _, fast = train(*start, "--lr", 0.1, "--warmup", 10, "--checkpoint", "saved")
    assert slow[0] == fast[0] != train(recipe, "--steps", 1, "--batch", 3)[1][0]
    assert slow[1] != fast[1]
    again = "train", *recipe.split(), "--size", "tiny", "--checkpoint", "saved"
    assert_one_line_error(invoke(*again, "--lr", 0.2), "another --lr (0.1)")
    resumed = train(recipe, "--steps", 3, "--checkpoint", "saved")[1]
    assert resumed == pytest.approx(train(*start, "--steps", 3, "--lr", 0.1, "--warmup", 10)[1], rel=5e-3)
    assert_one_line_error(invoke(*again, "--lr", "nan"), "--lr must be positive")


def test_a_run_says_that_it_repeats_its_data_or_ends_in_its_warm_up():
    output = run(2, "--data", "day_0", "--batch", 108).output
    assert "about 4 passes" in output
    assert "ends inside its warm-up of 20 steps" in output
    quiet = run(2, "--data", "day_0", "--batch", 16, "--warmup", 2).output
    assert "passes" not in quiet
    assert "warm-up" not in quiet


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        (Options("base"), (1.5, 500)),
        (Options("large", Path("day_0")), (1.5, 500)),
        (Options("base", steps=64_000), (1.5, 500)),
        (Options("base", Path("day_0"), steps=64_000), (24, 8000)),
        (Options("base").resumed({"--size": "base"}), (24, 8000)),  # As release 0.1.0 saved it.
    ],
)
def test_dlrm_takes_nvidias_schedule_only_for_a_long_run_on_real_clicks(options, schedule):
    size = DlrmRecipe(options, None, True, torch.device("cpu")).size
    assert (size.peak_lr, size.warmup_steps) == schedule


def test_a_run_that_diverges_stops_and_keeps_its_checkpoint():
    options = "--lr", 1e9, "--warmup", 1, "--batch", 16, "--checkpoint", "saved"
    losses(1, *options)
    assert_one_line_error(run(40, *options), "the loss is no longer finite")
    assert len(torch.load("saved/checkpoint.pt")["tracks"]["torchweld"]["losses"]) < 10


def test_the_held_out_loss_is_that_of_the_predictions_for_the_users_file():
    rows = [[1 - row[0], *row[1:]] for row in ROWS[:25]]
    Path("valid.csv").write_text(text_of([NAMES, *rows], ","))
    options = "--data", "day_0", "--held-out", "valid.csv", "--checkpoint", "saved", "--batch", 16
    output, _ = train("dlrm", *options, "--steps", 30)
    Path("test.txt").write_text(text_of(row[1:] for row in rows))
    assert "Wrote 25 predictions" in predict("test.txt").output
    header, *chances = Path("out").read_text().split()
    pairs = zip(rows, map(float, chances), strict=True)
    loss = -sum(math.log(chance if row[0] else 1 - chance) for row, chance in pairs) / 25
    assert (header, loss) == ("probability", pytest.approx(held_out_loss(output), abs=0.005))
    assert predict("valid.csv", "labelled").exit_code == 0
    assert Path("labelled").read_text() == Path("out").read_text()


def test_a_held_out_file_leaves_all_the_data_to_training():
    Path("nine_tenths").write_text(text_of(row for index, row in enumerate(ROWS) if index % 10 != 9))
    assert losses(2, "--data", "nine_tenths", "--held-out", "day_0") == losses(2, "--data", "day_0")


def test_data_of_another_kind_is_refused():
    write_split_binary()
    assert_one_line_error(run(1, "--data", "day_0", "--held-out", "binary"), "other features")
    assert_one_line_error(run(1, "--held-out", "day_0"), "needs --data")
    assert_one_line_error(run(1, "--data", "binary", "--held-out", "absent"), "no such file")
    losses(1, "--data", "binary", "--checkpoint", "saved")
    assert "Wrote 700 predictions" in predict("binary").output
    written = Path("out").read_text()
    assert_one_line_error(predict("day_0"), "other features")
    for target in ("day_0", "saved/checkpoint.pt"):
        assert_one_line_error(predict("day_0", target), "would overwrite")
    assert Path("out").read_text() == written


@pytest.mark.parametrize(
    ("recipe", "lines", "expected"),
    [
        ("bert", ["aaaaaaaa[MASK]aaaa[MASK]a", "", "bbbbbbbbbb[MASK]b"], ["a" * 15, "", "b" * 12]),
        ("sparse-lm --model lstm", ["abc", "", "abcdef"], ["defg", "abcdefg", "g"]),
        pytest.param("sparse-lm", ["abc", "abcdef"], ["defg", "g"], marks=pytest.mark.full),
    ],
    ids=["bert", "lstm", "transformer"],
)
def test_a_text_model_predicts_what_it_has_learned(recipe, lines, expected):
    if recipe == "bert":  # It takes longer to learn where a byte's neighbours are.
        Path("text.txt").write_text(("a" * 99 + "\n" + "b" * 99 + "\n") * 4)
    Path("other.txt").write_text("zyxw " * 60)
    options = "--data", "text.txt", "--held-out", "other.txt", "--checkpoint", "saved", "--warmup", 5, "--batch", 8
    output, history = train(recipe, *options, "--steps", 40 if recipe == "bert" else 25)
    assert held_out_loss(output) > history[-1] + 1
    Path("lines.txt").write_text("\n".join(lines) + "\n")
    assert predict("lines.txt").exit_code == 0
    records = list(map(json.loads, Path("out").read_text().splitlines()))
    assert records == [{"input": line, "prediction": text} for line, text in zip(lines, expected, strict=True)]


def test_the_speed_includes_the_wait_for_data():
    track = Track(None, timed_units=100, timed_seconds=1.0, data_seconds=3.0)
    assert (track.units_per_second, track.units_per_step_second) == (25, 100)


@pytest.mark.parametrize("recipe", ["bert", "sparse-lm"])
def test_fp8_takes_effect_or_says_why_not(monkeypatch, recipe):
    start = recipe, "--steps", 2, "--batch", 2
    output, plain = train(*start, "--fp8")
    assert "runs without FP8, because it is too narrow to gain" in output
    monkeypatch.setattr("torchweld._ops.dense.fp8.api.BREAK_EVEN", 0)
    output, rounded = train(*start, "--fp8")
    assert "multiply in FP8" in output
    assert rounded != plain
    assert rounded == pytest.approx(plain, rel=0.02)
    assert_one_line_error(invoke("train", "sparse-lm", "--model", "lstm", "--fp8"), "--model transformer only")
