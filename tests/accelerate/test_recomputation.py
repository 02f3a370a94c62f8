"""A forward and its recomputation take the same route, and draw the same dropout masks."""

import pytest
import torch
import torch.nn.functional as F
from layer_support import kinds, layer, twins
from support import DEVICE, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.usefixtures("quickly"), pytest.mark.filterwarnings("ignore:torchweld runs a layer")]


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


def post_norm():
    return layer(lambda self, x: self.norm(x + F.dropout(self.c(F.dropout(F.gelu(self.a(x)), 0.3)), 0.3)))


LAYERS = {
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True, device=DEVICE),
    "attention": lambda: SelfAttention(8, 2, 0.3, device=DEVICE),
    "post-norm": post_norm,
}


def gradients(model, outs):
    model.zero_grad()
    sum(out.sin().sum() for out in outs).backward()
    return [param.grad for param in model.parameters()]


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_masks_do_not_depend_on_grad_mode(build):
    model, input = twins(build())[0], randn(2, 5, 8, grad=True)
    torch.manual_seed(0)
    with torch.no_grad():
        first = model(input)
    torch.manual_seed(0)
    expected = gradients(model, [second := model(input)])
    torch.testing.assert_close(first, second)
    torch.manual_seed(0)
    torch.testing.assert_close(gradients(model, [checkpoint(model, input, use_reentrant=True)]), expected)
    assert kinds(model)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("hooked", [[True], [False], [True, False], [False, True, False]])
def test_a_hook_that_only_looks_may_come_and_go_before_backward(hooked, reentrant):
    model, input, grads = twins(post_norm())[0], randn(2, 5, 8, grad=True), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        outs = []
        for has_hook in hooked:
            handle = model.norm.register_forward_hook(lambda *_: None)
            if not has_hook:
                handle.remove()
            outs.append(run(input))
            handle.remove()
        handle = model.norm.register_forward_hook(lambda *_: None)
        if hooked[-1]:
            handle.remove()
        grads.append(gradients(model, outs))
        handle.remove()
    torch.testing.assert_close(*grads)


def test_a_recomputation_after_another_length_has_been_read():
    model, inputs, grads = twins(post_norm())[0], [randn(2, length, 8, grad=True) for length in (3, 4)], []
    for run in (lambda x: checkpoint(model, x, use_reentrant=False), model):
        torch.manual_seed(0)
        grads.append(gradients(model, [run(input) for input in inputs]))
    torch.testing.assert_close(*grads)


def test_a_checkpoint_inside_a_layer():
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.saves_memory else self.inner(x).clone()

    model, input, grads = twins(layer(forward, inner=post_norm(), saves_memory=True))[0], randn(2, 8, grad=True), []
    for model.saves_memory in (True, False):
        torch.manual_seed(0)
        grads.append(gradients(model, [model(input)]))
    torch.testing.assert_close(*grads)


def test_a_recomputation_that_cannot_follow_its_forward_raises():
    def forward(self, x):
        if torch.is_grad_enabled():
            print(end="")
        return F.dropout(self.a(x), 0.5)

    out = checkpoint(twins(layer(forward))[0], randn(2, 8, grad=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="dropout masks would differ"):
        out.sum().backward()
