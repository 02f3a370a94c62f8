"""Every kernel builds for every supported card, fits its shared memory, and has a name that says what it does."""

import functools
import importlib
import json
import pkgutil
import re

import pytest
import torch
from kernel_workloads import EVERY_KERNEL, WIDE_SHAPES
from support import DEVICE, HALF, ROOT, randn, run_python

import torchweld
from torchweld import functional
from torchweld._bench.accuracy import check_case
from torchweld._core.cards import KIB, KNOWN_CARDS, card_of, standing_in

pytestmark = pytest.mark.kernels
NAME = re.compile(r"[a-z][a-z0-9_]*_(forward|backward|step)(_[a-z0-9_]+)?_kernel")
# The kernels that are bound by memory. Each must load 16 bytes at a time in some variant.
STREAMING = re.compile(
    r"\.((norm|pointwise|softmax|max_pool|embedding|cross_entropy|dot_interaction|transducer_joint)_(for|back)ward"
    r"|normalize|input_gradient|frozen_backward|index_mul|attention_forward|project_heads_backward_pack"
    r"|rnnt_loss_(forward_scores|backward)|pruning_forward_score|(multi_tensor|rows)_step)_kernel$"
)
# No machine code is run, so it need not be fast.
QUICKLY = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}


@functools.cache
def all_kernels():
    from torchweld._core.launch import Kernel

    names = [module.name for module in pkgutil.walk_packages(torchweld.__path__, "torchweld.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    return {value.name: value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


def build(capability, work, last, **environment):
    """The offline compiler's report. A variant that it only names has no "shared"."""
    result = run_python(ROOT / "tests" / "offline_compiler.py", capability, work, last, **QUICKLY, **environment)
    assert result.returncode == 0, result.stderr[-4000:]
    builds = [json.loads(line) for line in result.stdout.splitlines()]
    assert [build for build in builds if build.get("shared", 0) > KNOWN_CARDS[capability].shared_memory] == []
    return builds


@pytest.mark.host
def test_every_kernel_builds_and_fits_and_is_named_for_its_op_and_direction():
    builds = build(90, "kernels", "ptx", TRITON_DEBUG="1")
    assert {build["kernel"] for build in builds if "shared" in build} == set(all_kernels())
    names = {build["name"] for build in builds}
    assert [name for name in names if not NAME.fullmatch(name)] == []
    assert {"rms_norm_forward_kernel", "layer_norm_backward_kernel", "swiglu_backward_kernel"} <= names
    # Attention's dropout, for one, wraps on purpose, and Triton's debug mode would stop it there.
    assert [build["name"] for build in builds if build.get("checks_overflow")] == []


def test_every_kernel_says_what_it_computes():
    assert [name for name, kernel in all_kernels().items() if not kernel.jit.fn.__doc__] == []


@pytest.mark.host
@pytest.mark.parametrize("capability", [86, pytest.param(120, marks=pytest.mark.full)])
def test_the_widest_shape_builds_and_fits(capability):
    stages = {build["name"]: build["stages"] for build in build(capability, "widest", "shared")}
    assert stages["add_rms_norm_backward_kernel"] == 2  # Three would need 106,504 bytes.
    assert stages["layer_norm_backward_kernel"] == 3  # What fits is left as it was tuned.


@pytest.mark.full
@pytest.mark.host
@pytest.mark.parametrize("capability", [80, 86, 90, 100, 120])
def test_every_variant_builds_and_fits(capability):
    builds = build(capability, "variants", "cubin")
    assert {build["kernel"] for build in builds} == set(all_kernels())
    assert set(filter(STREAMING.search, all_kernels())) <= {build["kernel"] for build in builds if build["wide_loads"]}


@pytest.mark.full
@pytest.mark.host
@pytest.mark.parametrize("capability", [70, 75, 80, 86, 100, 120])
def test_every_wide_shape_builds_and_fits(capability):
    assert len(build(capability, "wide", "shared")) > len(WIDE_SHAPES)


@pytest.fixture
def builds(monkeypatch):
    """Makes every kernel forget what it has launched, and collects the variants that are launched from now on."""
    from torchweld._core.launch import Kernel

    compiled, build = [], Kernel.build

    def record(kernel, *arguments):
        result = build(kernel, *arguments)
        compiled.append(result[0])
        return result

    monkeypatch.setattr(Kernel, "build", record)
    for kernel in all_kernels().values():
        monkeypatch.setattr(kernel, "_compiled", {})
    return compiled


@pytest.mark.gpu
@pytest.mark.parametrize("wide", WIDE_SHAPES, ids=str)
def test_wide_shapes_are_right_within_99_kib(wide, builds):
    with standing_in(card_of(DEVICE)._replace(shared_memory=99 * KIB)):
        check_case(wide.case, wide.inputs(DEVICE))
    assert max(compiled.metadata.shared for compiled in builds) <= 99 * KIB


@pytest.mark.gpu
def test_a_kernel_that_cannot_fit_says_so(builds):
    query, bounds = randn(64, 1, 64, dtype=HALF), torch.tensor([0, 64], dtype=torch.int32, device=DEVICE)
    with standing_in(card_of(DEVICE)._replace(shared_memory=KIB)), pytest.raises(RuntimeError, match="has 1,024"):
        functional.varlen_attention(query, query, query, bounds)


@pytest.mark.gpu
@pytest.mark.parametrize("run", EVERY_KERNEL)
def test_every_kernel_runs_in_debug_mode(run, builds, monkeypatch):
    monkeypatch.setattr("triton.knobs.runtime.debug", True)  # What TRITON_DEBUG=1 sets when Triton is imported.
    run(DEVICE, HALF)
    torch.cuda.synchronize()
    assert {compiled.metadata.debug for compiled in builds} == {True}


@pytest.mark.gpu
def test_a_profile_shows_the_names():
    x = randn(8, 64, grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        functional.swiglu(functional.rms_norm(x, (64,))).sum().backward()
        torch.cuda.synchronize()
    expected = {f"{op}_{direction}_kernel" for op in ("rms_norm", "swiglu") for direction in ("forward", "backward")}
    assert expected <= {event.name for event in profile.events()}
