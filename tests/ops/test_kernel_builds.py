"""Every kernel is launched by the suite, and builds for every supported GPU."""

import importlib
import json
import pkgutil

import pytest
from support import DEVICE, HALF, ROOT, run_python

import torchweld

pytestmark = pytest.mark.kernels
# sm_86 and sm_89 run what sm_80 does, with the least shared memory of any supported card.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
STREAMING = ("._forward", "._backward", "._sweep", "._pack_heads", "._frozen_backward", "._score", "._walk_spans")
# Only the PTX and the shared memory are read, so the machine code need not be fast.
QUICKLY = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}


def all_kernels():
    from torchweld._core.launch import Kernel

    names = [module.name for module in pkgutil.walk_packages(torchweld.__path__, "torchweld.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    return {value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


def test_every_kernel_is_launched(monkeypatch):
    import offline_compiler

    from torchweld._core.launch import Kernel

    launched, launch = set(), Kernel.__call__

    def record(kernel, programs, *arguments, **constants):
        if programs:
            launched.add(kernel.name)
        launch(kernel, programs, *arguments, **constants)

    monkeypatch.setattr(Kernel, "__call__", record)
    offline_compiler.run_everything(DEVICE, HALF)
    assert launched == all_kernels()


@pytest.mark.parametrize(("capability", "few"), [(80, True), (90, False), (100, True)])
def test_every_kernel_builds_and_fits(capability, few):
    result = run_python(ROOT / "tests" / "offline_compiler.py", capability, *["--few"] * few, **QUICKLY)
    assert result.returncode == 0, result.stderr[-4000:]
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    assert {build["kernel"] for build in builds} == all_kernels()
    assert [build for build in builds if build["shared"] > SHARED_MEMORY[capability]] == []
    with_wide_loads = {build["kernel"] for build in builds if build["wide_loads"]}
    assert few or {name for name in all_kernels() if name.endswith(STREAMING)} <= with_wide_loads
