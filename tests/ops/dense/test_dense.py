"""What is particular to linear layers, MLPs and gated activations."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, randn

from torchweld import functional, nn


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_weight_gradients_accumulate_unrounded_in_an_fp32_buffer(dtype, backend):
    weight, bias = randn(6, 16, dtype=dtype, grad=True), randn(6, dtype=dtype, grad=True)
    main_grad, expected = torch.ones(6, 16, device=DEVICE), 1
    for _ in range(3):
        input, upstream = randn(2, 5, 16, dtype=dtype, grad=True), randn(2, 5, 6, dtype=dtype)
        functional.linear(input, weight, bias, main_grad=main_grad).backward(upstream)
        expected += upstream.flatten(0, 1).double().t() @ input.flatten(0, 1).double()
    torch.testing.assert_close(main_grad, expected.float())
    torch.testing.assert_close(input.grad, upstream @ weight)
    assert weight.grad is None
    assert bias.grad is not None


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("sizes", [[5, 3], [5, 9, 4, 7, 1]])
def test_mlp_equals_its_layers_in_sequence(activation, bias, sizes, backend):
    module, input = nn.MLP(sizes, bias, activation, DEVICE), randn(2, 3, 5, grad=True)
    expected = module.layers[0](input)
    for layer in module.layers[1:]:
        expected = layer(getattr(F, activation)(expected))
    # The result may be modified in place, as a linear layer's may.
    outputs = module(input).mul_(2), expected * 2
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out.sin().sum(), [input, *module.parameters()])] for out in outputs)
    )


def test_gated_modules_and_mixed_dtypes(backend):
    gate, up = randn(3, 10, dtype=HALF), randn(3, 10)
    torch.testing.assert_close(nn.SwiGLU()(gate, up), F.silu(gate.float()) * up)
    torch.testing.assert_close(nn.GeGLU()(up), F.gelu(up[:, :5]) * up[:, 5:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.swiglu(randn(2, 5)), "even"),
        (lambda: functional.mlp(randn(2, 5), []), "at least one weight"),
        (lambda: functional.mlp(randn(2, 5), [randn(4, 5), randn(3, 5)]), r"weights\[1\] must have shape"),
        (lambda: functional.linear(randn(2, 5), randn(4, 5, dtype=HALF)), "like the input"),
        (lambda: functional.linear(randn(2, 5), randn(4, 5), main_grad=randn(4, 5, dtype=HALF)), "float32 buffer"),
        (lambda: nn.MLP([4]), "sizes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
