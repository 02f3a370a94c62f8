"""`torchweld train dlrm`, and Criteo's formats. Every row here is made up."""

import gzip
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from click_support import NAMES, ROWS, losses, run, text_of, write_split_binary
from command_support import assert_one_line_error, invoke

from torchweld._recipes.dlrm import area_under_curve

pa, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))


@pytest.fixture(autouse=True)
def _as_a_user(monkeypatch, tmp_path, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    Path("day_0").write_text(text_of(ROWS))


def test_both_models_find_the_planted_signal():
    output = run(150, "--baseline").output
    assert all(words in output for words in ("synthetic", "samples/s", "speed-up"))
    ours, plain = (
        float(re.search(rf"{name}(?: +[\d.]+){{3}} +([\d.]+)", output)[1]) for name in ("torchweld", "baseline")
    )
    assert ours > 0.75
    assert ours == pytest.approx(plain, abs=0.01)


def test_the_area_under_the_curve_counts_ties_as_half():
    assert area_under_curve(torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0.0, 1, 0, 1])) == 3.5 / 4


def test_counts_become_logarithms_and_categories_hashes():
    from torchweld._recipes.criteo_rows import Reader

    long = "a category of many bytes"
    rows = [[1, None, -3, 7, *[0] * 10, None, "ab", " ab ", "ba", f"{long} 1", f"{long} 2", *["x"] * 20]] * 2
    Path("day_1").write_text(text_of([*rows, [None] * 40]))
    (clicks,) = Reader().read([Path("day_1")])
    assert clicks.numbers[:, :4].tolist() == [pytest.approx([0, 0, math.log(10), math.log(3)])] * 2
    empty, first, again, *others = clicks.ids[0, :6].tolist()
    assert (empty, again, len({0, first, *others})) == (0, first, 5)
    assert clicks.ids[0].equal(clicks.ids[1])


def write_gzip(path):
    path.write_bytes(gzip.compress(text_of(ROWS).encode()))


def write_excel_csv(path):
    rows = [[index, *reversed(row)] for index, row in enumerate(ROWS)]
    path.write_text(text_of([["Id", *reversed(NAMES)], *rows], ";", "\r\n") + "\r\n", "utf-8-sig", newline="")


def write_pandas_csv(path):
    path.write_text(text_of([range(40), *([float(v) if isinstance(v, int) else v for v in row] for row in ROWS)], ","))


def write_parquet(path):
    table = pa.table({f"_c{index}": column for index, column in enumerate(zip(*ROWS, strict=True))})
    parquet.write_table(table.set_column(20, "_c20", table[20].dictionary_encode()), path, row_group_size=25)


def write_days(path):
    path.mkdir()
    for name, rows in {"day_2": ROWS[:33], "day_10": ROWS[33:], "._day_2": [["junk"]], "readme.txt": [["hi"]]}.items():
        (path / name).write_text(text_of(rows))


FORMATS = {
    "day_0.gz": write_gzip,
    "[b]excel.csv": write_excel_csv,
    "pandas.csv": write_pandas_csv,
    "clicks.parquet": write_parquet,
    "days": write_days,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_losses(name):
    FORMATS[name](Path(name))
    assert losses(2, "--data", name) == losses(2, "--data", "day_0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row[:-1], "Expected 40 columns, got 39"),
        (lambda row: [2, *row[1:]], "the label must be 0 or 1"),
        (lambda row: [0, "inf", *row[2:]], "counts must be finite"),
        (lambda row: [None, *row[1:]], "the label must be 0 or 1"),
        (lambda row: [0, "\x1b[31m", *row[2:]], "invalid value '\\x1b[31m'"),
        (lambda row: [*row[:-1], "f" * 257], "limit of 256 bytes"),
    ],
)
def test_a_malformed_row_is_named_far_into_a_file(change, message, monkeypatch):
    monkeypatch.setattr("torchweld._recipes.criteo_rows._CHUNK_BYTES", 100_000)
    Path("bad.tsv").write_text(text_of([NAMES]) + text_of(ROWS) * 100 + text_of([change(ROWS[0]), *ROWS]))
    result = run(1, "--data", "bad.tsv")
    for words in ("bad.tsv", "row 6002", message):
        assert_one_line_error(result, words)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("absent", None, "no such file"),
        ("day_1", b"", "fewer than 10 rows"),
        ("other.csv", b"a,b\n1,2\n", "has 2 columns"),
        ("test.txt", text_of(row[1:] for row in ROWS).encode(), "has no label"),
        ("wide.csv", text_of(ROWS).encode("utf-16"), "save it as UTF-8"),
        ("odd.tsv", text_of([["one", *ROWS[0][1:]], *ROWS]).encode(), "row 1: the label must be 0 or 1"),
        ("cut.gz", gzip.compress(text_of(ROWS).encode())[:500], "cannot read cut.gz"),
        ("text.parquet", b"not parquet at all", "cannot read text.parquet"),
        ("spec.yaml", b"feature_spec: [", "not a feature spec"),
        ("spec.yaml", b"feature_spec: {}", "lacks the entry 'channel_spec'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_data_gets_one_line(name, contents, message):
    if contents is not None:
        Path(name).write_bytes(contents)
    assert_one_line_error(run(1, "--data", name), message)


def test_split_binary_batches_go_round_the_files_in_the_channels_order():
    from torchweld._recipes.split_binary import SplitBinaryClicks

    arrays, rows = write_split_binary(), np.arange(512, 1024) % 700
    batch = next(SplitBinaryClicks(Path("binary/feature_spec.yaml"), 10).batches(512, 1, torch.device("cpu")))
    expected = arrays["numerical"][rows], np.stack([arrays["cat_1"], arrays["cat_0"]], 1)[rows], arrays["label"][rows]
    assert all(map(np.array_equal, batch, expected))


def test_damaged_split_binary_is_named():
    arrays = write_split_binary()
    assert_one_line_error(run(1, "--data", "binary", "--metrics", "binary/test/label.bin"), "would overwrite")
    arrays["cat_0"][600] = 5
    arrays["cat_0"].tofile("binary/train/cat_0.bin")
    assert_one_line_error(run(2, "--data", "binary"), "cat_0.bin: row 601: cat_0 must be from 0 to 4, got 5")
    arrays["cat_1"][:-1].tofile("binary/train/cat_1.bin")
    assert_one_line_error(run(2, "--data", "binary"), "cat_1.bin has 699 rows")


@pytest.mark.parametrize("data", [[], ["--data", "day_0"], ["--data", "binary"]])
def test_a_resumed_run_equals_an_unbroken_one(data):
    write_split_binary()
    losses(3, "--checkpoint", "saved", *data)
    assert losses(5, "--checkpoint", "saved", *data) == losses(5, *data)
    assert_one_line_error(invoke("train", "bert", "--checkpoint", "saved"), "another recipe")
