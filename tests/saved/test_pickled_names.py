"""Old pickles find what they name, and new ones name public modules."""

import ast
import inspect
import io
import pickle
import pkgutil
import subprocess
import sys
import textwrap

import pytest
import torch
from saved import archive
from saved.archive import TORCHWELD
from saved.module_cases import MODULES, public_objects

import torchweld
from torchweld import _old_paths

pytestmark = pytest.mark.host


def test_every_name_in_an_old_pickle_resolves():
    assert archive.unresolved(TORCHWELD) == [], "add these to MOVED in src/torchweld/_old_paths.py"


def test_an_old_path_gives_the_public_object_of_that_name():
    assert set(archive.read(TORCHWELD, "public-names/whole.pt")) <= set(public_objects())


def test_no_module_gives_a_moved_name_to_something_else():
    for old, new in _old_paths.MOVED.items():
        if ":" in old:
            assert pkgutil.resolve_name(f"torchweld.{old}") is pkgutil.resolve_name(f"torchweld.{new}")


def test_a_module_that_still_exists_can_have_moved_names(monkeypatch):
    monkeypatch.setitem(_old_paths.MOVED, "_core.files:Gone", "nn:LayerNorm")
    monkeypatch.setattr(_old_paths, "_OLD_MODULES", {"torchweld._core.files"})
    monkeypatch.setattr(torchweld._core, "files", pkgutil.resolve_name("torchweld._core.files"))
    monkeypatch.delitem(sys.modules, "torchweld._core.files")
    assert pickle.loads(b"ctorchweld._core.files\nGone\n.") is torchweld.nn.LayerNorm
    assert callable(pickle.loads(b"ctorchweld._core.files\nread_text\n."))
    with pytest.raises(AttributeError, match="Unknown"):
        pickle.loads(b"ctorchweld._core.files\nUnknown\n.")


def test_an_old_model_loads_where_only_torch_is_imported():
    program = f"""
        import io, zipfile, torch
        files = zipfile.ZipFile({str(TORCHWELD)!r})
        for name in ("BlockSparseLinear", "accelerate-encoder", "Pruner"):
            model = torch.load(io.BytesIO(files.read(name + "/whole.pt")), weights_only=False)["model"]
            print(model(torch.ones(2, 16)).shape[1])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["16", "16", "8"], result.stderr


def test_public_objects_pickle_under_their_public_names():
    for value in public_objects():
        assert "._" not in value.__module__
        assert pickle.loads(pickle.dumps(value)) is value
    torch.save([case.build() for case in MODULES.values()], file := io.BytesIO())
    assert [name for name in archive.named_in(file.getvalue()) if name[0].startswith("torchweld._")] == []


def test_the_source_of_public_objects_is_found():
    for value in public_objects():
        assert ast.parse(inspect.getsource(value)).body[0].name == value.__name__
