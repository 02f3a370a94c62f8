"""The choice between kernels and reference, and life without Triton or a compiler."""

import pytest
import torch
from support import ROOT, randn, run_python

from torchweld import functional
from torchweld._core import backend

WITHOUT_TRITON = "import sys; sys.modules['triton'] = None\n"


def test_importing_loads_torch_alone():
    heavy = "{'triton', 'typer', 'rich', 'torch._dynamo', 'transformers'}"
    script = (
        f"import sys, torch; before = set(sys.modules); import torchweld; print({heavy} & (set(sys.modules) - before))"
    )
    assert run_python("-c", script).stdout.strip() == "set()"


def test_without_triton_the_reference_trains_and_a_message_names_the_cure():
    script = WITHOUT_TRITON + (
        "import os, torch, torchweld\n"
        "layer = torchweld.nn.TransformerLayer(8, 2, 8)\n"
        "layer(torch.randn(3, 2, 8)).sum().backward()\n"
        "torchweld.optim.AdamW(layer.parameters()).step()\n"
        "print('trained')\n"
        "os.environ['TORCHWELD_BACKEND'] = 'triton'\n"
        "layer(torch.randn(3, 2, 8))\n"
    )
    result = run_python("-c", script)
    assert result.stdout.strip() == "trained", result.stderr
    assert "pip install 'triton" in result.stderr


def test_auto_warns_once_where_triton_cannot_run(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")
    monkeypatch.setattr(backend, "triton_problem", lambda: "Install a compiler")
    backend._triton_runs_or_warn.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="Install a compiler") as warned:
            assert [backend._kernels_run_on(True, torch.device("cpu")) for _ in range(2)] == [False, False]
    finally:
        backend._triton_runs_or_warn.cache_clear()
    assert len(warned) == 1


@pytest.mark.kernels
def test_a_kernels_failure_is_not_hidden(monkeypatch):
    from torchweld._core.launch import Kernel

    monkeypatch.setattr(Kernel, "__call__", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        functional.layer_norm(randn(2, 8), 8)


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "cuda")
    with pytest.raises(ValueError, match="TORCHWELD_BACKEND must be one of"):
        functional.layer_norm(randn(2, 8), 8)


def test_meta_tensors_give_shapes():
    assert functional.rms_norm(torch.empty(2, 8, device="meta"), 8).shape == (2, 8)


@pytest.mark.host
def test_the_wheel_is_pure_python_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    monkeypatch.chdir(ROOT)
    built = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    monkeypatch.chdir(tmp_path)
    script = (
        "import importlib.resources, torchweld\n"
        "print(torchweld.__file__, (importlib.resources.files(torchweld) / 'py.typed').is_file())"
    )
    location, typed = run_python("-c", script, PYTHONPATH=str(wheel)).stdout.rsplit(maxsplit=1)
    assert location.startswith(str(wheel))
    assert typed == "True"
