"""What users saved with release 0.1.0 loads, and goes on to the numbers that the release gave."""

import zipfile

import pytest
import torch
from saved import archive, runs
from saved.archive import TORCHWELD
from saved.module_cases import CONVERTED, MODULES, OVER_RANKS, VALUES
from saved.optimizer_cases import OPTIMIZERS, SHARDED
from support import DEVICE

import torchweld

CASES = MODULES | CONVERTED | VALUES | OPTIMIZERS


@pytest.fixture
def reference(monkeypatch, _fresh_state):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, case in CASES.items() for form in case.forms])
def test_a_saved_file_goes_on_as_it_did(name, form, reference):
    archive.check(TORCHWELD, name, CASES[name], form)


@pytest.mark.kernels
@pytest.mark.parametrize("name", [*CONVERTED, *(pytest.param(name, marks=pytest.mark.full) for name in MODULES)])
def test_a_whole_model_goes_on_with_the_kernels(name):
    archive.check(TORCHWELD, name, CASES[name], "whole", device=DEVICE)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_is_still_converted_and_can_be_undone(name):
    model = archive.read(TORCHWELD, f"{name}/whole.pt")["model"]
    assert torchweld.acceleration_report(model).fused
    assert not torchweld.acceleration_report(torchweld.decelerate(model)).fused


def test_what_was_saved_in_a_process_group_goes_on_in_one(reference):
    with runs.process_group():
        for name, case in SHARDED.items():
            archive.check(TORCHWELD, name, case, "state")
        for name, case in OVER_RANKS.items():
            for form in case.forms:
                archive.check(TORCHWELD, name, case, form)


@pytest.mark.parametrize("recipe", runs.RECIPES)
def test_a_recipe_resumes(recipe, tmp_path, reference):
    (tmp_path / "run").mkdir()
    with zipfile.ZipFile(TORCHWELD) as files:
        (tmp_path / "run" / "checkpoint.pt").write_bytes(files.read(f"train-{recipe}/checkpoint.pt"))
    expected = archive.read(TORCHWELD, f"train-{recipe}/losses.pt")
    torch.testing.assert_close(runs.train(recipe, tmp_path, 4), expected, rtol=1e-4, atol=0)
