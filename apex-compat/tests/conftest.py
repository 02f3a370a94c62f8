"""The main suite's fixtures and hooks, and an amp that starts afresh in each test."""

import importlib.util
from pathlib import Path

import pytest

_spec = importlib.util.spec_from_file_location("main_conftest", Path(__file__).parents[2] / "tests" / "conftest.py")
_main = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_main)
pytest_configure, pytest_collection_modifyitems = _main.pytest_configure, _main.pytest_collection_modifyitems
_frozen_imports, _fresh_state, backend = _main._frozen_imports, _main._fresh_state, _main.backend


@pytest.fixture
def reference(monkeypatch, _fresh_state):
    """For tests of what surrounds the kernels, which Triton's interpreter would only slow down."""
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")


@pytest.fixture(autouse=True)
def _fresh_amp():
    from apex.amp import _amp_state, amp

    registered = list(amp._REGISTERED)
    yield
    _amp_state.handle._deactivate()
    vars(_amp_state).clear()
    _amp_state.__init__()
    amp._REGISTERED[:] = registered
