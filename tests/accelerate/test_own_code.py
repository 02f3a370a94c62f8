"""A converted layer does what its code says, whenever that code or its surroundings change."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from layer_support import assert_agree, counting_reads, kinds, layer, left, twins
from support import DEVICE, HALF, randn
from torch import nn

import torchweld
from torchweld._accelerate.unit import MOST_GRAPHS

pytestmark = [pytest.mark.usefixtures("quickly"), pytest.mark.filterwarnings("ignore:torchweld runs a layer")]


def mlp(self, x):
    return x if self.skip else x + self.c(self.act(self.a(self.norm(x))))


def block():
    return layer(mlp, skip=False, act=F.gelu)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random])
def test_a_random_branch_is_taken_as_often_as_torch_takes_it(draw):
    models = twins(layer(lambda self, x: x if draw() < 0.5 else mlp(self, x), skip=False, act=F.gelu))
    input, outs = randn(3, 8), []
    for model in models:
        torch.manual_seed(0), random.seed(0)
        outs.append([model(input) for _ in range(8)])
    torch.testing.assert_close(*outs)
    assert 0 < sum(out is input for out in outs[0]) < 8
    assert "cannot read it as one graph" in torchweld.acceleration_report(models[0]).skipped[""]
    assert kinds(models[0]) == {"LayerNorm"}


def test_a_layer_that_cannot_be_read_says_so_once():
    model, _ = twins(layer(lambda self, x: self.norm(x) if x.sum() > 0 else x))
    with pytest.warns(UserWarning, match="runs a layer as it is written") as said, counting_reads() as reads:
        for _ in range(3):
            model(randn(3, 8).abs())
    assert (len(said), reads.count(type(model))) == (1, 1)


CHANGES = {
    "flag": lambda model: setattr(model, "skip", True),
    "function": lambda model: setattr(model, "act", F.relu),
    "child": lambda model: setattr(model, "norm", nn.RMSNorm(8, device=DEVICE)),
    "epsilon": lambda model: setattr(model.norm, "eps", 0.5),
    "frozen": lambda model: model.a.weight.requires_grad_(False),
    "bias": lambda model: setattr(model.c, "bias", None),
    "child's forward": lambda model: setattr(model.c, "forward", lambda x: x[..., :8]),
    "own forward": lambda model: setattr(model, "forward", lambda x: model.norm(x) * 2),
    "hook": lambda model: model.a.register_forward_hook(lambda _, __, out: out * 2),
    "pre-hook": lambda model: model.norm.register_forward_pre_hook(lambda _, args: args[0].sin()),
    "backward hook": lambda model: model.c.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,)),
    "own hook": lambda model: model.register_forward_hook(lambda _, __, out: out * 2),
    "parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.a),
    "weights in place": lambda model: nn.init.constant_(model.a.weight, 0.1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_after_the_first_call_take_effect(change):
    models = twins(block())
    assert_agree(models, randn(3, 8))
    for model in models:
        change(model)
    assert_agree(models, randn(3, 8))


class Scaled(nn.Module):
    def scale(self, x):
        return x * 2

    def forward(self, x):
        return self.scale(x)


@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (Scaled, "scale", lambda self, x: x * 3),
        (Scaled, "forward", lambda self, x: x + 1),
        (nn.Linear, "forward", lambda self, x: F.linear(x, self.weight * 2, self.bias)),
        (F, "layer_norm", lambda x, shape, weight, bias, eps: x * weight + bias),
        (nn.Module, "__call__", lambda self, *args: nn.Module._wrapped_call_impl(self, *args) * 2),
    ],
)
def test_functions_patched_later_take_effect(owner, name, function, monkeypatch):
    models = twins(layer(mlp, skip=False, act=Scaled()))
    assert_agree(models, randn(3, 8))
    monkeypatch.setattr(owner, name, function)
    assert_agree(models, randn(3, 8))


def test_hooks_on_all_modules_see_every_call_and_the_graph_returns_after_them():
    model, _ = twins(block())
    model(randn(3, 8))
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(type(module))):
        model(randn(3, 8))
        assert left(model) == ["there is a hook on all modules"] * 2
    assert called == [nn.LayerNorm, nn.Linear, nn.Linear, type(model)]
    model(randn(3, 8))
    assert not left(model)


def test_a_hook_on_the_layer_itself_leaves_it_fused():
    model, _ = twins(block())
    model.register_forward_pre_hook(lambda module, args: args)
    model(randn(3, 8))
    assert "MLP" in kinds(model)
    assert "forward" not in vars(model)


def test_a_block_that_leaves_autocast_stays_in_fp32():
    def forward(self, x):
        with torch.autocast(DEVICE.type, enabled=False):
            hidden = self.c(F.relu(self.a(x * 1e5)))
        return hidden, self.b(x)

    models = twins(layer(forward))
    with torch.autocast(DEVICE.type, torch.float16):
        ours, expected = (model(torch.ones(3, 8, device=DEVICE)) for model in models)
    torch.testing.assert_close(ours, expected)
    assert "MLP" in kinds(models[0])


def test_a_part_under_no_grad_gets_no_gradient():
    def forward(self, x):
        gate = self.a(x)
        with torch.no_grad():
            gate, up = F.silu(gate), self.b(x)
        return x + self.c(gate * up)

    assert_agree(twins(layer(forward)), randn(3, 8))


def test_an_error_inside_a_graph_leaves_autocast_and_grad_mode_as_they_were():
    def forward(self, x, matrix):
        with torch.autocast(DEVICE.type, HALF), torch.no_grad():
            return self.a(x) + torch.linalg.cholesky(matrix).sum()

    model, _ = twins(layer(forward))
    with pytest.raises(torch.linalg.LinAlgError):
        model(randn(3, 8), -torch.eye(2))
    assert "linalg_cholesky" in left(model)[0]
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE.type)) == (True, False)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def keeps_and_returns(self, x):
    self.feature = self.bn(x)
    self.seen.append(hidden := self.bn(x.sin()))
    self.calls += 1
    return F.relu(self.feature), F.relu(hidden), hidden


def test_values_that_a_layer_keeps_or_returns_are_real_and_its_effects_happen():
    models = twins(layer(keeps_and_returns, bn=nn.BatchNorm1d(8), seen=[], calls=torch.zeros(())))
    for _ in range(2):
        assert_agree(models, randn(4, 8))
    torch.testing.assert_close(*([m.feature, m.seen, m.calls, m.state_dict()] for m in models))
    assert "BatchNorm" in kinds(models[0])


def one_norm_twice(self, x):
    return F.relu(self.bn(x) + self.bn(x.exp()))


def writes_through_a_view(self, x):
    hidden = self.a(x)
    before = F.gelu(hidden.detach() * 1)
    hidden[:, :4] = 0
    hidden.view(-1).mul_(2)
    return self.c(F.relu(hidden)), before


def writes_after_a_sum(self, x):
    total = x + self.c(self.a(x))
    alias = total.view(-1)
    total.mul_(2)
    return self.norm(total), alias


@pytest.mark.parametrize("forward", [one_norm_twice, writes_through_a_view, writes_after_a_sum])
def test_writes_happen_in_the_models_order(forward):
    models = twins(layer(forward, bn=nn.BatchNorm1d(8)))
    assert_agree(models, randn(4, 8))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_write_to_the_input_reaches_the_caller():
    model, _ = twins(layer(lambda self, x: self.norm(F.relu(x, inplace=True))))
    input = randn(3, 8)
    model(input)
    assert input.min() == 0


def test_an_autograd_function_runs_its_backward_when_backward_runs():
    strength = [1.0]

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -strength[0] * grad)

    model, _ = twins(layer(lambda self, x: Reverse.apply(x)))
    input = randn(3, 8, grad=True)
    out, strength[0] = model(input), 3.0
    out.sum().backward()
    assert (input.grad == -3).all()


def test_a_bad_call_raises_torchs_error_and_does_not_turn_the_layer_off():
    model, _ = twins(block())
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(randn(3, 9))
    model(randn(3, 8))
    assert not left(model)


def test_like_layers_share_graphs_and_lengths_cost_one_more():
    first = block()
    model, plain = twins(nn.Sequential(*(copy.deepcopy(first) for _ in range(3))))
    with counting_reads() as reads:
        for length in (3, 4, 5, 6):
            assert_agree([model, plain], randn(2, length, 8))
    assert len(reads) == 2


@pytest.mark.full
def test_a_layer_that_changes_on_every_call_is_soon_left_alone():
    def forward(self, x):
        self.calls += 1
        return self.a(x) * self.calls

    models = twins(layer(forward, calls=0))
    with counting_reads() as reads:
        for _ in range(MOST_GRAPHS + 3):
            assert_agree(models, randn(3, 8))
    assert len(reads) == MOST_GRAPHS
    assert "keeps changing" in left(models[0])[0]


def test_threads_share_a_layer():
    model, plain = twins(block())
    input, outs = randn(3, 8), []
    threads = [threading.Thread(target=lambda: outs.extend(model(input) for _ in range(20))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(outs, [plain(input)] * 60)


def test_dynamos_settings_and_the_generators_stay_the_users():
    from torch._dynamo import config

    model, input = twins(block())[0], randn(3, 8)
    with config.patch(recompile_limit=1, suppress_errors=True):
        before = config.get_config_copy(), random.getstate(), torch.get_rng_state().tolist()
        for rows in (1, 2, 3):
            model(input[:rows])
        assert (config.get_config_copy(), random.getstate(), torch.get_rng_state().tolist()) == before
    assert not left(model)
