"""Criteo's files and folders as people have them. Every row here is made up."""

import gzip
import itertools
import math
from pathlib import Path

import pytest
import torch
from click_support import NAMES, ROWS, losses, run, text_of
from command_support import assert_one_line_error

pytest.importorskip("pyarrow")
from torchweld._recipes import criteo_rows
from torchweld._recipes.clicks import joined
from torchweld._recipes.criteo import CriteoClicks

OTHER = text_of(ROWS[::-1])


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    Path("day_0").write_text(text_of(ROWS))


def read(text, **options):
    Path("clicks.csv").write_bytes(text.encode())
    return joined(criteo_rows.Reader(**options).read([Path("clicks.csv")]))


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("train.csv", ["valid.csv", "test.csv"]),
        ("train.txt", ["test.txt"]),
        ("criteo_train-0.tsv", ["criteo_val-0.tsv", "sampleSubmission.csv"]),
        ("train/part_0.tsv", ["validation/part_0.tsv", "test/part_0.tsv"]),
        ("day_0", ["day_0.gz", "day_0.tsv", "test.csv"]),
    ],
    ids=str,
)
def test_a_folder_gives_its_training_rows_once_and_says_what_was_read(chosen, others):
    for name, text in {chosen: text_of(ROWS), "readme.txt": "hello", **dict.fromkeys(others, OTHER)}.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert losses(1, "--data", "data") == losses(1, "--data", "day_0")
    reading, _, left_out = run(1, "--data", "data").output.partition("Left out")
    assert f"Reading from data: {chosen}." in reading
    assert all(name in left_out for name in others)


def test_a_folder_with_no_training_split_is_refused():
    Path("data").mkdir()
    for name in ("valid.csv", "test.csv"):
        Path("data", name).write_text(OTHER)
    assert_one_line_error(run(1, "--data", "data"), "name the file to read")


@pytest.mark.parametrize("label", ["1", " 1", "+1", "1e0", "1.0", '"1"', "True"])
def test_a_first_row_is_data_however_its_numbers_are_spelled(label):
    rows = [[label, *ROWS[0][1:-1], "label"], *ROWS]
    assert read(text_of(rows, ",")).labels.tolist() == [1, *(row[0] for row in ROWS)]


@pytest.mark.parametrize(
    "text",
    [
        text_of([["click", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))], *ROWS]),
        text_of([[*NAMES[1:], "click"], *([*row[1:], row[0]] for row in ROWS)], ","),
        text_of([[None] * 40, NAMES, *ROWS[:9], ["  "], *ROWS[9:], [" "]], ";", "\r"),
        text_of(ROWS).removesuffix("\n"),
        text_of(ROWS, ", "),
        text_of(ROWS, end="\t\n"),
    ],
    ids=["other names", "label last", "blank rows", "no last newline", "spaces", "last separator"],
)
def test_a_file_gives_the_same_rows_wherever_its_chunks_end(text, monkeypatch):
    expected = read(text_of(ROWS))
    monkeypatch.setattr(criteo_rows, "_CHUNK_BYTES", 777)
    assert all(map(torch.equal, read(text), expected))


def test_hashes_are_those_that_checkpoints_were_trained_with():
    ids = read(text_of([[0, *[0] * 13, "", "a", "68fd1e64", "a category of many bytes", *["x"] * 22]])).ids
    assert ids[0, :4].tolist() == [0, 1036990275698465238, 2302886814381588927, 6319350590498925953]


def test_counts_may_be_fractions_and_may_be_transformed_already():
    text = text_of([[1, 0.25, None, *ROWS[0][3:]], *ROWS])
    assert read(text).numbers[0, :2].tolist() == pytest.approx([math.log(3.25), 0])
    assert read(text, counts_are_raw=False).numbers[0, :2].tolist() == [0.25, 0]
    assert "--counts transformed" in run(1, "--data", "clicks.csv", "--checkpoint", "saved").output
    assert_one_line_error(
        run(2, "--data", "clicks.csv", "--checkpoint", "saved", "--counts", "transformed"), "--counts"
    )


@pytest.mark.parametrize("holds_out", [True, False])
def test_a_streamed_file_gives_its_rows_in_order_and_again(holds_out, monkeypatch):
    whole = read(text_of(ROWS))
    monkeypatch.setattr(criteo_rows, "_CHUNK_BYTES", 2000)
    source = CriteoClicks(Path("clicks.csv"), 2, True, holds_out)
    rows = [row for row in range(60) if not holds_out or row not in (9, 19)] * 3
    batches = itertools.islice(source.batches(16, 1, torch.device("cpu")), 7)
    assert all(map(torch.equal, joined(batches), whole.take(torch.tensor(rows[16:128]))))
    assert source.rows == pytest.approx(60, rel=0.3)
