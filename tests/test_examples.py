"""Every example runs, in tiny form and with nothing downloaded."""

import gc
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)

    def as_a_program(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return as_a_program


def numbers(pattern, text):
    return [float(number.replace(",", "")) for number in re.findall(pattern, text)]


def test_every_example_has_a_test():
    assert [file.name for file in EXAMPLES.glob("*.py") if f"test_{file.stem}" not in globals()] == []


def test_bf16_weights(run):
    assert numbers(r"(\S+) bytes", run("bf16_weights.py", 2)) == [12, 6, 14, 12, 8, 6.13, 6]


def test_int8_moments(run):
    adamw, adamw_8bit, muon, muon_8bit = numbers(r"loss (\S+)", run("int8_moments.py", 4, 16))
    assert (adamw_8bit, muon_8bit) == pytest.approx((adamw, muon), abs=0.002)


def test_finetune(run):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    config = transformers.GPT2Config(vocab_size=257, n_layer=2, n_embd=32, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    output = run("finetune.py", "--model", "tiny", "--steps", 3, "--batch", 2, "--length", 16)
    (difference,) = numbers(r"in a step's loss: (\S+)", output)
    assert difference < (0.02 if torch.cuda.is_available() else 1e-4)  # A GPU trains in bf16.


def test_prune_resnet(run, monkeypatch):
    timm = pytest.importorskip("timm")
    tiny = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), channels=(16,) * 4, zero_init_last=False)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: tiny)
    output = run("prune_resnet.py")
    assert numbers(r"at most (\S+)\.", output)[0] < 1e-4
    assert 2 * numbers(r"([\d,]+) of [\d,]+ values", output)[0] == numbers(r"of ([\d,]+) values", output)[0]


def test_recompute_memory(run):
    if not torch.cuda.is_available():
        with pytest.raises(SystemExit, match="finds no GPU"):
            run("recompute_memory.py")
        return
    gc.collect()  # Or earlier tests' tensors could be freed between two readings.
    kept = numbers(r"(\d+) MiB", run("recompute_memory.py"))
    assert len(kept) == 5
    assert kept == sorted(kept, reverse=True)


@pytest.mark.gpu
def test_block_density():
    pytest.importorskip("matplotlib")
    example = runpy.run_path(str(EXAMPLES / "block_density.py"))
    diagonal = torch.eye(example["SIDE"] // 128, dtype=torch.bool)
    assert all(example[op](diagonal, 128) > 0 for op in ("linear", "attention"))


def test_fp8_training(run):
    pytest.importorskip("transformers")
    sizes = ["--width", 64, "--layers", 1, "--batch", 2, "--length", 16, "--steps", 10]
    losses = numbers(r"held-out loss (\S+)", run("fp8_training.py", "--fp8", "--text", EXAMPLES, *sizes))
    assert losses == pytest.approx(list(json.loads(Path("FP8-seed-0.json").read_text()).values()), abs=1e-4)
    assert losses[-1] < losses[0]
