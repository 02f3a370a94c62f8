"""Made-up click logs, and runs of `torchweld train dlrm` on them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from command_support import invoke

yaml = pytest.importorskip("yaml")
NAMES = ["label", *(f"I{index}" for index in range(1, 14)), *(f"C{index}" for index in range(1, 27))]


def made_up_rows(count):
    draw = random.Random(0)
    return [
        [draw.randrange(2)]
        + [draw.choice([None, -3, -1, 0, 7, 90210]) for _ in range(13)]
        + [draw.choice([None, "68fd1e64", "00001e10", f"{draw.getrandbits(32):08x}"]) for _ in range(26)]
        for _ in range(count)
    ]


ROWS = made_up_rows(60)


def text_of(rows, delimiter="\t", end="\n"):
    return "".join(delimiter.join("" if value is None else str(value) for value in row) + end for row in rows)


def run(steps, *options):
    return invoke("train", "dlrm", "--size", "tiny", "--steps", steps, "--metrics", "log.jsonl", *options)


def losses(steps, *options):
    result = run(steps, *options)
    assert result.exit_code == 0, result.output
    return [json.loads(line)["loss"] for line in Path("log.jsonl").read_text().splitlines()]


def write_split_binary(rows=700):
    draw, numbers = np.random.default_rng(0), ["num_0", "num_1"]
    arrays = {"label": draw.random(rows) < 0.3, "numerical": draw.random((rows, 2)).astype("float16")}
    arrays |= {
        "cat_0": draw.integers(5, size=rows, dtype="int8"),
        "cat_1": draw.integers(2000, size=rows, dtype="int16"),
    }
    features = {"label": {"dtype": "bool"}} | {name: {"dtype": "float16"} for name in numbers}
    features |= {"cat_0": {"dtype": "int8", "cardinality": 5}, "cat_1": {"dtype": "int16", "cardinality": 2000}}
    sources = {"train": [], "test": []}
    for split, chunks in sources.items():
        Path("binary", split).mkdir(parents=True)
        for name, array in arrays.items():
            array.tofile(f"binary/{split}/{name}.bin")
            held = numbers if name == "numerical" else [name]
            chunks.append({"type": "split_binary", "features": held, "files": [f"{split}/{name}.bin"]})
    channels = {"categorical": ["cat_1", "cat_0"], "numerical": numbers, "label": ["label"]}
    spec = {"feature_spec": features, "source_spec": sources, "channel_spec": channels, "metadata": {}}
    Path("binary/feature_spec.yaml").write_text(yaml.dump(spec))
    return arrays
