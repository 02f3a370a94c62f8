"""What the contract does not cover of the adapters' kernels."""

import pytest
import torch
from support import DEVICE, maker

from torchweld._ops.dense.lora import reference
from torchweld._ops.dense.lora.api import adapted
from torchweld._ops.dense.lora.reference import Bundle, Plan

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_fp32_adapters_on_narrow_activations_keep_the_precision_of_fp32(dtype):
    make, wide = maker(dtype), maker(torch.float32)
    input, weight, a, b = make(150, 600), make(200, 600), wide(8, 600), wide(200, 8)
    upstream, plan = make(150, 200), Plan(dtype, [Bundle([0], [0.3], 0.0, torch.float32)])
    grads = torch.autograd.grad(adapted(input, None, plan, [weight, None, a, b]), (a, b), upstream)
    exact = input.double() @ a.double().T @ b.double().T * 0.3
    for grad, expected in zip(grads, torch.autograd.grad(exact, (a, b), upstream.double()), strict=True):
        assert torch.dist(grad, expected) <= 8 * torch.finfo(torch.float32).eps * expected.norm()


def test_an_unused_result_leaves_its_adapter_without_gradients():
    make, plan = maker(torch.float32), Plan(torch.float32, [Bundle([0, 1], [1.0, 2.0], 0.0, torch.float32)])
    input, weights, factors = make(5, 8), [make(12, 8), make(1, 8)], [make(2, 8), make(2, 8), make(12, 2), make(1, 2)]
    params, leaves = [*weights, None, None, *factors], [input, *weights, *factors]
    outs = adapted(input, None, plan, params), reference.adapted(input, None, plan, [None], *params)
    grads = [torch.autograd.grad(out[1], leaves, torch.ones(5, 1, device=DEVICE), allow_unused=True) for out in outs]
    torch.testing.assert_close(*grads)
