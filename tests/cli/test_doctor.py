"""`torchweld doctor` on other cards, and on a Triton that is there but cannot be used."""

import sys

import pytest
from command_support import invoke

from torchweld._cli.doctor import what_it_gets
from torchweld._core import backend
from torchweld._core.cards import KNOWN_CARDS, Card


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


@pytest.mark.parametrize(
    ("card", "said"),
    [
        (KNOWN_CARDS[86], "every kernel"),
        (KNOWN_CARDS[75], "torch's ops for attention"),
        (Card("P100", 60, 49152, 56), "no kernels. Triton needs sm_70"),
        (Card("MI300X", 94, 65536, 304, is_rocm=True), "no kernels. The kernels have never run on an AMD GPU"),
    ],
)
def test_it_says_what_a_card_gets(card, said):
    assert said in what_it_gets(card)
