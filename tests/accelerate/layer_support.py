"""Small layers that no pattern has seen, and their unconverted twins."""

import contextlib
import copy
import warnings

import pytest
import torch
from architectures import randomized
from support import DEVICE, HALF
from torch import nn
from torch.utils._pytree import tree_leaves

import torchweld
from torchweld._accelerate import unit


@pytest.fixture
def quickly(monkeypatch):
    """With no GPU, graphs are rewritten as ever, but their steps run the reference, since the interpreter is slow."""
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    monkeypatch.setattr(unit, "use_kernels", lambda one: one.device == DEVICE and one.dtype != torch.float64)


def layer(forward, **members):
    """It has linear layers `a` and `b` from 8 features to 12, `c` back to 8, and a `norm`."""
    module = type("Unseen", (nn.Module,), {"forward": forward})()
    usual = {"a": nn.Linear(8, 12), "b": nn.Linear(8, 12), "c": nn.Linear(12, 8), "norm": nn.LayerNorm(8)}
    for name, member in (usual | members).items():
        setattr(module, name, member)
    return randomized(module).to(DEVICE)


def twins(model):
    return torchweld.accelerate(copy.deepcopy(model)), model


def results(model, *inputs, autocast=False, seed=0, **options):
    """The outputs, their strides, and every gradient."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in inputs]
    model.zero_grad()
    torch.manual_seed(seed)
    with torch.autocast(DEVICE.type, HALF) if autocast else contextlib.nullcontext():
        outs = [out for out in tree_leaves(model(*inputs, **options)) if torch.is_tensor(out)]
    sum(out.float().sin().sum() for out in outs if out.requires_grad).backward()
    strides = [[stride for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1] for out in outs]
    grads = {name: param.grad for name, param in model.named_parameters()}
    return {"outs": outs, "strides": strides, "inputs": [x.grad for x in inputs if torch.is_tensor(x)], **grads}


def assert_agree(models, *inputs, **options):
    ours, expected = (results(model, *inputs, **options) for model in models)
    assert ours.pop("strides") == expected.pop("strides")
    tolerance = {"rtol": 0.05, "atol": 0.1} if options.get("autocast") else {"rtol": 2e-4, "atol": 5e-5}
    torch.testing.assert_close(ours, expected, **tolerance)


def assert_as_accurate(models, *inputs):
    """Under autocast, each result is at most twice as far from fp32's as the twin's is, give or take a rounding."""
    exact = results(copy.deepcopy(models[1]), *(x.float() if x.is_floating_point() else x for x in inputs))
    found = [results(model, *inputs, autocast=True) for model in models]
    assert found[0].pop("strides") == found[1].pop("strides")
    del exact["strides"]
    for name, truths in exact.items():
        for ours, plain, truth in zip(*map(tree_leaves, (found[0][name], found[1][name], truths)), strict=True):
            if truth is None:
                assert ours is None
                continue
            assert ours.dtype == plain.dtype
            rounding = torch.finfo(HALF).eps * truth.norm()
            assert torch.dist(ours, truth) <= 2 * torch.dist(plain, truth) + rounding, name


def kinds(model):
    """The kinds of block that ran fused."""
    return {kind for entry in torchweld.acceleration_report(model).fused.values() for kind in entry.split(", ")} - {
        "layer"
    }


def left(model):
    """What ran in torch, or why."""
    report = torchweld.acceleration_report(model)
    return [*report.skipped.values(), *report.left.values()]


@contextlib.contextmanager
def counting_reads():
    from torchweld._accelerate.reader import Reader

    reads, read = [], Reader.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "read", lambda reader, call: reads.append(type(call.module)) or read(reader, call))
        yield reads


@pytest.fixture
def captures(quickly, monkeypatch):
    """Collects the layers' recordings, as they are made. With no GPU, graphs are imitated."""
    import cpu_graphs

    from torchweld._accelerate.replay.recording import Recording

    if DEVICE.type == "cpu":
        cpu_graphs.install(monkeypatch)
    made, record = [], Recording.__init__
    monkeypatch.setattr(
        Recording, "__init__", lambda self, job, *args: record(self, job, *args) or made.append(job.shapes)
    )
    return made


def ran(model, way):
    """Whether each layer's last call was "packed", or "replayed"."""
    layers = [found for module in model.modules() if (found := unit.unit_of(module)) and found.executor]
    return [found.notes.get(way) == "" and not isinstance(found.outcome, str) for found in layers]


@pytest.fixture
def quietly():
    """For a test in which layers may run as written, padded or uncaptured."""
    warnings.filterwarnings("ignore", "torchweld runs a layer")
