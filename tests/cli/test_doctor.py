"""`torchweld doctor` on a Triton that is there but cannot be used."""

import sys

import pytest
from command_support import invoke

from torchweld._core import backend


@pytest.mark.parametrize(
    ("source", "diagnosis"),
    [("__version__ = '3.1.0'", "Triton 3.1.0 is too old"), ("raise ImportError('bad symbol')", "none (bad symbol)")],
)
def test_an_old_or_broken_triton_is_named(source, diagnosis, tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    installed = sys.modules.pop("triton", None)
    backend.triton_problem.cache_clear()
    try:
        output = invoke("doctor").output
    finally:
        backend.triton_problem.cache_clear()
        sys.modules.pop("triton", None)
        if installed:
            sys.modules["triton"] = installed
    assert diagnosis in output
    assert "pip install" in output
