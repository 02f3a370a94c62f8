"""A layer's kernels are found ahead of its first run, and a new size needs no other."""

import contextlib
import copy
import gc
import threading
import warnings

import pytest
import torch
from layer_support import layer, results
from support import DEVICE, HALF, randn
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

import torchweld
from torchweld._core import builds

launch = pytest.importorskip("torchweld._core.launch")


def variant(kernel, arguments, constants):
    key = [kernel.name, *constants.items()]
    launch._describe(launch._as_pointers(arguments), kernel._specialized, key)
    return tuple(key)


@contextlib.contextmanager
def watching(cold=True, launches=True):
    """The variants that were rehearsed and launched. Where it is `cold`, every launch counts as a miss of the cache."""
    rehearsed, launched, call = set(), set(), launch.Kernel.__call__

    def watched(kernel, programs, *arguments, **constants):
        if builds.STATE.is_rehearsing:
            rehearsed.add(variant(kernel, arguments, constants))
            return
        launched.add(variant(kernel, arguments, constants))
        builds.wait_for(builds.start(builds.note_parsed if cold else int))
        if launches:
            call(kernel, programs, *arguments, **constants)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.Kernel, "__call__", watched)
        yield rehearsed, launched


def feed_forward():
    def forward(self, x):
        return self.norm(x + self.drop(self.c(nn.functional.gelu(self.a(x)))))

    return layer(forward, drop=nn.Dropout(0.25)), randn(2, 3, 8)


def convolution():
    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu_()

    return layer(forward, conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4)), randn(2, 4, 3, 3)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [feed_forward, convolution])
def test_a_rehearsal_finds_every_kernel_and_changes_nothing(make, autocast):
    plain, input = make()
    model, twin = (torchweld.accelerate(copy.deepcopy(plain)) for _ in range(2))
    with watching() as (rehearsed, launched), torch.autograd.graph.save_on_cpu():
        first = results(model, input, autocast=autocast)
    assert len(launched) > 3
    assert rehearsed == launched
    torch.testing.assert_close(first, results(twin, input, autocast=autocast), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:Error detected")
def test_anomaly_detection_finds_no_fault_in_a_rehearsal():
    model, input = feed_forward()
    with watching() as (rehearsed, launched), torch.autograd.set_detect_anomaly(True):
        results(torchweld.accelerate(model), input)
        assert torch.is_anomaly_enabled()
    assert rehearsed == launched


def test_no_fake_tensor_outlives_a_rehearsal(monkeypatch):
    from torchweld._accelerate import rehearsal

    mode = rehearsal._fake_mode()
    monkeypatch.setattr(rehearsal, "_fake_mode", lambda: mode)
    model, input = feed_forward()
    with watching() as (rehearsed, _):
        results(torchweld.accelerate(model), input, autocast=True)
    gc.collect()
    assert rehearsed
    assert not [value for value in gc.get_objects() if type(value) is FakeTensor and value.fake_mode is mode]


def test_a_product_that_is_summed_in_fp32_can_be_rehearsed():
    from torchweld._accelerate import rehearsal

    with rehearsal._fake_mode():
        total, factor = torch.empty(4, 4), torch.empty(4, 4, dtype=torch.bfloat16)
        assert torch.addmm(total, factor, factor, out_dtype=torch.float32, beta=1.0, out=total) is total


def test_kernels_that_are_cached_need_no_rehearsal():
    model, input = feed_forward()
    results(copy.deepcopy(torchweld.accelerate(feed_forward()[0])), input)  # On a GPU, this fills the cache.
    with watching(cold=False) as (rehearsed, launched):
        results(torchweld.accelerate(model), input)
    assert launched
    assert not rehearsed


def test_builds_overlap_but_their_parsing_does_not():
    if builds.pool()._max_workers < 2:
        pytest.skip("needs two cores")
    both, order = threading.Barrier(2, timeout=60), []

    def build():
        order.append("parsed")
        builds.note_parsed()
        both.wait()

    started = [(builds.start(build), order.append("returned"))[0] for _ in range(2)]
    assert [build.future.exception() for build in started] == [None, None]
    assert order == ["parsed", "returned"] * 2


def test_a_rehearsal_may_fail_but_keeps_no_warning_back():
    builds.rehearse(lambda: 1 / 0)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="once"):
        builds.rehearse(lambda: warnings.warn("said once", stacklevel=1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_new_image_size_or_batch_needs_no_new_kernel(layout):
    model = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(4, 16))
    torchweld.accelerate(model.to(DEVICE))
    counts = []
    with watching(cold=False, launches=False) as (_, launched):
        for batch, height, width in (4, 16, 16), (1, 7, 9), (3, 4, 4), (16, 33, 40):
            model(
                randn(batch, 16, height, width, dtype=HALF).contiguous(memory_format=layout)
            ).square().sum().backward()
            counts.append(len(launched))
    assert counts[0] > 8
    assert len(set(counts)) == 1
