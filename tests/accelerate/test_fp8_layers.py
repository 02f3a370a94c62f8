"""`accelerate(model, fp8=True)`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, loss_of, randomized
from fp8_support import assert_as_accurate, narrow_fp8  # noqa: F401
from layer_support import results
from support import DEVICE, assert_same, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld._accelerate.unit import unit_of
from torchweld._bench.tensorwise import fp8_layers_of, use_tensorwise_recipe
from torchweld._core import cards
from torchweld._ops.dense.fp8 import api, copies

pytestmark = pytest.mark.usefixtures("narrow_fp8")


def block(forward, **members):
    """It has linear layers `a` and `b` from 32 features to 48, `c` back to 32, and a `norm`."""
    module = type("Unseen", (nn.Module,), {"forward": forward})()
    usual = {"a": nn.Linear(32, 48), "b": nn.Linear(32, 48, False), "c": nn.Linear(48, 32), "norm": nn.LayerNorm(32)}
    for name, member in (usual | members).items():
        setattr(module, name, member)
    return module


def stack(forward, count=2):
    first = block(forward)
    return randomized(nn.Sequential(*(copy.deepcopy(first) for _ in range(count)))).to(DEVICE)


def with_fp8(model):
    return torchweld.accelerate(copy.deepcopy(model), fp8=True)


def with_tensorwise_recipe(model, names):
    use_tensorwise_recipe(model := copy.deepcopy(model), names)
    return model


def steps_of(layer):
    nodes = unit_of(layer).outcome._module.graph.nodes
    return [node.target.__name__ for node in nodes if "step" in node.meta and node.target.__name__ != "weight_copies"]


def gated(self, x):
    normed = self.norm(x)
    return x + self.c(self.b(normed) * F.silu(self.a(normed)))


def post_norm(self, x):
    return self.norm(x + self.c(F.gelu(self.a(x))))


def relu(self, x):
    return x + self.c(self.a(self.norm(x)).relu())


def hidden_used_twice(self, x):
    hidden = self.a(x)
    return x + self.c(F.silu(hidden) * self.b(x)) + hidden[..., :32]


def sum_used_first(self, x):
    total = x + x.sin()
    normed, early = self.norm(total), total.cos()
    return early + self.c(self.a(normed).tanh())


@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (gated, ["fp8_layers", "add_residual"]),
        (post_norm, ["fp8_layers", "norm"]),
        (relu, ["fp8_layers", "add_residual"]),
        (hidden_used_twice, ["fp8_layers", "gate", "fp8_layers", "add_residual"]),
        (sum_used_first, ["norm", "fp8_layers", "fp8_layers", "add_residual"]),
    ],
)
@pytest.mark.usefixtures("quickly")
def test_blocks_become_few_steps_and_are_as_accurate_as_the_tensorwise_recipe(forward, steps):
    model, x = stack(forward, 1), randn(3, 70, 32)
    ours = with_fp8(model)
    actual = results(ours, x)
    assert steps_of(ours[0]) == steps
    outcomes = actual, results(with_tensorwise_recipe(model, fp8_layers_of(ours)), x), results(model.double(), x.double())
    assert actual["strides"] == outcomes[2]["strides"]
    tensors = ([x for x in torch.utils._pytree.tree_leaves(one) if torch.is_tensor(x)] for one in outcomes)
    assert_as_accurate(*tensors, chance=1.5)


def _full(*names):
    return [pytest.param(name, marks=pytest.mark.full) for name in names]


@pytest.mark.parametrize(
    "name", ["Llama", *_full("GPT-2", "BERT", "Phi-3", "Gemma 3", "GPT-NeoX", "T5 v1.1", "Qwen2", "ViT (timm)")]
)
@pytest.mark.usefixtures("quickly")
def test_architectures_are_as_accurate_as_the_tensorwise_recipe(name):
    library, build, make_inputs = ARCHITECTURES[name]
    pytest.importorskip(library)
    model, inputs = randomized(build(**{"use_cache": False} if library == "transformers" else {})).to(DEVICE), {key: x.to(DEVICE) for key, x in make_inputs().items()}

    def gradient(model):
        loss_of(model, inputs).backward()
        return [torch.cat([param.grad.flatten() for param in model.parameters() if param.grad is not None])]

    actual = gradient(ours := with_fp8(model))
    layers = {name for name, part in model.named_modules() if type(part).__name__ in ("Linear", "Conv1D")}
    repeated = {name for name in layers if any(map(str.isdigit, name.split(".")))}
    assert fp8_layers_of(ours) - {"cls.predictions.transform.dense"} == repeated
    assert ours.state_dict().keys() == model.state_dict().keys()
    assert_as_accurate(actual, gradient(with_tensorwise_recipe(model, fp8_layers_of(ours))), gradient(model), chance=1.5)
