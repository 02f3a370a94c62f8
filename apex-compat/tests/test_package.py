"""The package as programs probe it, the benchmark's pairs, and the rules as a GPU's compiler sees them."""

import importlib
import importlib.metadata
import os
import pkgutil
import sys
from pathlib import Path

import kernel_time
import pytest
import torch
from oracles import assert_close
from support import DEVICE, ROOT, run_python
from torch.utils._pytree import tree_map

import apex
from apex import _rules

SOURCE = ROOT / "apex-compat" / "src"
EXTENSIONS = sorted(file.stem for file in SOURCE.glob("*.py"))


def test_every_module_is_installed_and_imports():
    names = [module.name for module in pkgutil.walk_packages([str(SOURCE / "apex")], "apex.")]
    homes = {
        Path(importlib.import_module(name).__file__).is_relative_to(Path(apex.__file__).parents[1])
        for name in names + EXTENSIONS
    }
    assert homes == {True} and "torchweld" in importlib.metadata.version("apex")


def test_what_is_left_out_fails_as_programs_expect():
    assert apex.amp.__path__ and "state_dict" in vars(apex.amp) and not hasattr(apex, "RNN")
    for name in ("apex.transformer.parallel_state", "apex.contrib.nccl_allocator"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_the_migration_page_names_every_extension():
    page = (ROOT / "docs" / "migration.md").read_text()
    assert [name for name in EXTENSIONS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("case", kernel_time.CASES)
def test_the_two_sides_of_a_benchmark_do_the_same_work(case, reference):
    adapter, native = kernel_time.CASES[case](kernel_time.Sizes(DEVICE, small=True))
    assert_close(tree_map(torch.clone, adapter()), native(), 1e-4)


@pytest.mark.full
@pytest.mark.kernels
def test_every_rule_builds_for_a_gpu():
    result = run_python(Path(__file__).with_name("build_rules.py"), PYTHONPATH=os.pathsep.join(sys.path))
    assert result.returncode == 0, result.stderr[-4000:]
    rules = {name for name, value in vars(_rules).items() if getattr(value, "__module__", None) == _rules.__name__}
    assert set(result.stdout.split()) == rules - {"_broken"}
