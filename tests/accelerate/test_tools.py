"""Other tools still know a converted model, and the report tells what ran."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from architectures import randomized
from layer_support import assert_agree, kinds, layer, left, results, twins
from support import DEVICE, randn
from torch import nn

import torchweld


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def stack():
    return randomized(nn.Sequential(Block(), Block(), nn.LayerNorm(8))).to(DEVICE)


def test_every_module_keeps_its_class_and_its_forward(quickly):
    model, plain = twins(stack())
    model(randn(3, 8))
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert not any("forward" in vars(module) for module in model.modules())
    torchweld.decelerate(model)
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in plain.modules()]


@pytest.mark.filterwarnings("ignore")
def test_quantizing_and_fusing_find_every_layer():
    quantization = pytest.importorskip("torch.ao.quantization")
    quantized = [quantization.quantize_dynamic(model.cpu(), {nn.Linear}) for model in twins(stack())]
    assert list(map(type, quantized[0].modules())) == list(map(type, quantized[1].modules()))
    images = twins(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).eval())
    fused = [quantization.fuse_modules(model, ["0", "1", "2"]) for model in images]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHWELD_BACKEND", "auto")
        torch.testing.assert_close(*(model(torch.ones(3, 8)) for model in quantized))
        torch.testing.assert_close(*(model(torch.ones(1, 3, 2, 2)) for model in fused))


TRACERS = {
    "script": lambda model, input: torch.jit.script(model),
    "trace": lambda model, input: torch.jit.trace(model, input),
    "fx": lambda model, input: torch.fx.symbolic_trace(model),
    "export": lambda model, input: torch.export.export(model, (input,)).module(),
    "compile": lambda model, input: torch.compile(model, fullgraph=True, backend="eager"),
    "vmap": lambda model, input: torch.func.vmap(model),
}


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_get_the_models_own_code(tracer):
    if tracer in ("script", "trace") and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    (model, plain), input = twins(stack()), randn(3, 8)
    model(input)
    traced = TRACERS[tracer](model, input)
    torch.testing.assert_close(traced(input), plain(input), rtol=1e-5, atol=1e-6)
    assert "torchweld" not in str(getattr(traced, "inlined_graph", getattr(traced, "graph", "")))


def test_layers_that_the_user_compiles_one_by_one(quickly):
    model, plain = twins(stack())
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model[0].compile(backend=backend)
    model[1] = torch.compile(model[1], backend=backend)
    torchweld.accelerate(model)
    torch.testing.assert_close(model(input := randn(3, 8)), plain(input))
    assert graphs
    assert torchweld.acceleration_report(model).fused == {"2": "LayerNorm"}


def test_lazy_modules(quickly):
    model = torchweld.accelerate(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.ReLU()).to(DEVICE))
    for _ in range(2):
        assert model(randn(3, 8)).shape == (3, 4)
    assert "BatchNorm + activation" in kinds(model)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_converted_and_independent(clone, quickly):
    model, plain = twins(stack())
    model(randn(3, 8))
    other = clone(model)
    for param in model.parameters():
        nn.init.zeros_(param)
    assert_agree([other, plain], randn(3, 8))
    assert kinds(other) == kinds(model)


def test_shallow_copies_and_replicas_run_on_their_own_attributes(quickly):
    model = torchweld.accelerate(nn.LayerNorm(8, device=DEVICE))
    for other in (copy.copy(model), model._replicate_for_data_parallel()):
        vars(other).update(eps=0.5, _parameters={"weight": None, "bias": None})
        torch.testing.assert_close(other(input := randn(3, 8)), F.layer_norm(input, (8,), eps=0.5))


def test_a_model_is_freed_at_once(quickly):
    model, _ = twins(stack())
    model(randn(3, 8))
    gc.collect()
    model(randn(3, 8))
    weight = weakref.ref(model[0].up.weight)
    del model
    assert weight() is None


def test_the_report_before_and_after_a_call(quickly):
    model = randomized(
        nn.Sequential(Block(), Block(), layer(lambda self, x: self.norm(x.cos()), a=None, b=None, c=None))
    )
    torchweld.accelerate(model.to(DEVICE))
    assert str(torchweld.acceleration_report(model)).splitlines() == [
        "Fused: 6 modules",
        "     3 x *: layer",
        "     3 x *.norm: LayerNorm",
        "Skipped: 0 modules",
    ]
    model[1].up.register_forward_hook(lambda *_: None)
    model(randn(3, 8))
    report = torchweld.acceleration_report(model)
    assert report.fused == {"0": "MLP, dense + residual", "2": "layer"} | {f"{i}.norm": "LayerNorm" for i in range(3)}
    assert (report.skipped, report.left) == ({"1": "its up has a hook"}, {"2": "cos"})


def test_with_no_kernels_the_report_says_that_nothing_ran(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    model, _ = twins(stack())
    model(randn(3, 8))
    assert not kinds(model)
    assert all(reason.startswith("no kernels run") for reason in left(model))


def test_a_bad_request_is_named():
    with pytest.raises(TypeError, match="model must be"):
        torchweld.accelerate("gpt2")


@pytest.fixture
def inductor_on_a_gpu_only(monkeypatch):
    if DEVICE.type == "cpu":  # Inductor would take a minute to build its C++.
        from torch._dynamo.backends.debugging import aot_eager

        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, *graph: aot_eager(*graph))


@pytest.mark.kernels
@pytest.mark.usefixtures("inductor_on_a_gpu_only")
def test_the_compile_backend_takes_a_modules_numbers_as_settings_until_they_change():
    models = twins(stack()[:1])
    torchweld.decelerate(models[0])[0].compile(backend="torchweld", dynamic=True, fullgraph=True)
    with torch.profiler.profile() as profile:
        assert_agree(models, randn(3, 8))
    assert "torchweld::norm_backward" in {event.name for event in profile.events()}
    for model in models:
        model[0].norm.eps = 0.5
    assert_agree(models, randn(3, 8))


@pytest.mark.kernels
@pytest.mark.usefixtures("inductor_on_a_gpu_only")
@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_compile_backend_applies_the_patterns(autocast):
    model = randomized(nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)).to(DEVICE)
    ours = nn.Sequential(copy.deepcopy(model))
    ours.forward = torch.compile(lambda x: ours[0](x), backend="torchweld", fullgraph=True)
    for length in (3, 5):
        assert_agree([ours, nn.Sequential(model)], randn(2, length, 16), autocast=autocast)
    with torch.profiler.profile() as profile:
        results(ours, randn(2, 5, 16), autocast=autocast)
    assert "torchweld::norm_backward" in {event.name for event in profile.events()}


def test_the_trainer_takes_the_backends_name():
    accelerate = pytest.importorskip("accelerate")
    assert accelerate.utils.TorchDynamoPlugin(backend="torchweld").to_kwargs()["backend"] == "torchweld"
