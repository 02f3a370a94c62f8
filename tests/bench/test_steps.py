"""The whole-step benchmarks, at their tiny sizes: every contender does the same work, and a wrong result is caught."""

import pytest
import torch
from support import DEVICE

from torchweld._bench import runner
from torchweld._bench.steps import STEPS, accelerated, measure, peers


@pytest.fixture(autouse=True)
def _reference(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")


def losses(name, contender):
    step = STEPS[name].step(contender, DEVICE, "tiny")
    for module in step.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    before = [param.clone() for param in step.model.parameters()]
    found = [step.train(batch).item() for batch in step.batches]
    assert not all(map(torch.equal, before, step.model.parameters()))
    return found


@pytest.mark.parametrize("name", STEPS)
def test_ours_and_eager_train_the_same_model_on_the_same_batches(name):
    assert STEPS[name].contenders()[:3] == ["torchweld", "eager", "compile"]
    assert losses(name, "torchweld") == pytest.approx(losses(name, "eager"), rel=0.02)


@pytest.mark.parametrize("name", [name for name in STEPS if name != "step-dlrm"])
def test_the_compiled_peer_has_the_same_loss(name, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(options) or function)
    assert losses(name, "compile") == pytest.approx(losses(name, "eager"), rel=0.005)
    assert {options["dynamic"] for options in compiled} == {name in ("step-finetune", "step-lora")}


def test_the_compiled_masked_lm_scores_only_labelled_rows(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    step, rows = STEPS["step-bert"].step("compile", DEVICE, "tiny"), []
    step.model.cls.register_forward_hook(lambda module, args, out: rows.append(len(out)))
    step.epoch()
    assert rows == [(step.batches[0]["labels"] != -100).sum()]


def test_a_layer_that_was_renamed_is_not_left_uncompiled():
    with pytest.raises(RuntimeError, match="has no Block to compile"):
        peers.PEERS["compile"](torch.nn.Linear(2, 2), "Block", False)


@pytest.mark.parametrize("name", ["step-lora", "step-vit"])
def test_the_check_catches_a_wrong_gradient(name, monkeypatch):
    def spoil(model, **options):
        for param in model.parameters():
            if param.requires_grad:
                param.register_hook(lambda grad: 1.2 * grad)
        return model

    STEPS[name].check(DEVICE, "tiny")
    monkeypatch.setattr(accelerated, "accelerate", spoil)
    with pytest.raises(AssertionError, match="the gradients' error"):
        STEPS[name].check(DEVICE, "tiny")


def test_a_choice_that_leaves_no_contender_names_the_known_ones():
    with pytest.raises(runner.NoContender, match="torchweld, eager, compile"):
        runner.measure("step-vit", {}, only=["eagre"])


@pytest.mark.gpu
def test_a_step_is_timed_and_its_memory_measured():
    figures = measure.time_step(STEPS["step-finetune"].step("eager", DEVICE, "tiny"), quick=True)
    assert {"wall_us", "kernel_us", "peak_mib", "first_call_s"} <= set(figures)
