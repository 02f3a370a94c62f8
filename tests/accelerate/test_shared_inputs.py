"""Projections that share an input, and residuals whose gradient joins theirs."""

import io

import pytest
import torch
from accelerate_support import assert_twins_agree, batch, build, loss_and_gradients, randomized, twins
from support import DEVICE, HALF, OperatorCalls, randn
from torch import nn

import torchweld

pytestmark = pytest.mark.kernels


class Attention(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.heads, self.mix = 1, mix
        self.q, self.k, self.v, self.o = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, *others):
        return self.mix(self, x, *others)


def changes_its_input(self, x):
    x = x.clone()
    with torch.no_grad():
        first = self.q(x)
    second = self.k(x).detach()
    return first * second * self.v(x.mul_(2))


@pytest.mark.parametrize(
    ("mix", "inputs"),
    [
        (lambda self, x: self.o(self.q(x).mul_(0.5) * self.k(x).view(-1, 4).view(x.shape) + self.v(x)), 1),
        (lambda self, x: self.q(x) * self.q(x).sin(), 1),
        (lambda self, x: self.q(x) * self.k(x.cos()) + self.v(x), 1),
        (lambda self, x, memory: self.q(x) * self.k(memory) + self.v(memory), 2),
        (changes_its_input, 1),
    ],
    ids=["in-place", "unused", "other-input", "cross", "changed-input"],
)
def test_however_attention_uses_its_layers_the_result_is_its_own(mix, inputs):
    models = twins(randomized(Attention(mix)))
    assert torchweld.acceleration_report(models[0]).fused[""] == "attention"
    assert_twins_agree(models, *(randn(2, 3, 8, grad=True) for _ in range(inputs)))


@pytest.mark.parametrize("autocast", [False, True])
def test_hidden_states_get_their_whole_gradient_again_and_again(autocast):
    results = []
    for model in twins(build("bert", num_hidden_layers=2)):
        seen = []
        model.bert.encoder.layer[1].attention.register_forward_hook(lambda *call, seen=seen: seen.append(call[2][0]))
        with torch.autocast(DEVICE.type, HALF, enabled=autocast):
            out = model(**batch("bert"), output_hidden_states=True)
        wanted = [*out.hidden_states, *seen]
        first, second = (torch.autograd.grad(out.loss, wanted, retain_graph=True) for _ in "12")
        torch.testing.assert_close(first, second)
        results.append(torch.cat(first).float())
    assert torch.dist(*results) <= (0.03 if autocast else 1e-5) * results[1].norm()


@pytest.mark.parametrize("frozen", ["nothing", "key.weight", "query.bias"])
def test_under_autocast_three_projections_share_one_backward_product(frozen):
    models, results = twins(build("bert")), []
    with OperatorCalls() as seen:
        for model in models:
            for name, param in model.named_parameters():
                param.requires_grad_(not name.endswith(frozen))
            with torch.autocast(DEVICE.type, HALF):
                loss = model(**batch("bert")).loss
            loss.backward()
            layers = model.bert.encoder.layer[0].attention.self
            results.append(torch.cat([param.grad.flatten() for param in layers.parameters() if param.requires_grad]))
    assert (torch.ops.torchweld.pack_heads.default in seen.calls) == (frozen != "key.weight")
    assert torch.dist(*results) <= 0.03 * results[1].norm()


def test_an_activation_taken_by_a_hook_can_be_saved():
    model, file = torchweld.accelerate(build("bert")), io.BytesIO()
    model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda *call: torch.save(call[2], file))
    loss_and_gradients(model, **batch("bert"))
    file.seek(0)
    assert torch.load(file, weights_only=True).shape == (2, 7, 48)
