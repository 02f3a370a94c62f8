"""What is particular to the norms."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, HALF, assert_same, maker, randn, saved_tensors

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.cases import CASES


@settings(max_examples=20 if DEVICE.type == "cuda" else 8)
@given(st.sampled_from(["layer_norm", "rms_norm", "add_layer_norm"]), st.integers(1, 5), st.integers(8, 3000))
def test_any_width(name, rows, width):
    torch.manual_seed(width)
    check_case(CASES[name], CASES[name].inputs(maker(HALF), rows, width))


@pytest.mark.parametrize("width", [1, 768, 5120, 12288, 12289, 32768])
def test_widths_at_which_the_tiling_changes(width, poison):
    check_case(CASES["rms_norm"], CASES["rms_norm"].inputs(maker(HALF), 3, width))


@pytest.mark.parametrize(
    ("name", "options"),
    [("LayerNorm", {}), ("LayerNorm", {"bias": False}), ("LayerNorm", {"elementwise_affine": False}), ("RMSNorm", {})],
)
@pytest.mark.parametrize("shape", [(2, 3, 4, 6), (4, 6)])
def test_modules_are_torchs_twins(name, options, shape, backend):
    ours, theirs = (getattr(library, name)((4, 6), device=DEVICE, **options) for library in (nn, torch.nn))
    for param in theirs.parameters():
        torch.nn.init.normal_(param)
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    input, upstream = randn(*shape, grad=True), randn(*shape)
    results = [
        [out := module(input), *torch.autograd.grad(out, [input, *module.parameters()], upstream)]
        for module in (ours, theirs)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["AddLayerNorm", "AddRMSNorm"])
def test_residual_modules_drop_only_in_training(name, backend):
    module = getattr(nn, name)(40, dropout=0.5, return_sum=True, residual_in_fp32=True, device=DEVICE)
    input, residual = randn(6, 40, dtype=HALF), randn(6, 40, dtype=HALF)
    out, total = module(input, residual)
    assert (out.dtype, total.dtype) == (HALF, torch.float32)
    assert 0.3 < (total == residual).float().mean() < 0.7
    out, total = module.eval()(input, residual)
    assert_same(total, input.float() + residual)
    torch.testing.assert_close(out, getattr(torch.nn, name[3:])(40, device=DEVICE)(total).to(HALF))


@pytest.mark.parametrize("value", [0.1, 12345.678])
def test_a_constant_row_normalizes_to_zero(value, backend):
    assert not functional.layer_norm(torch.full((2, 777), value, device=DEVICE), 777).any()


def test_nan_stays_in_its_row(backend):
    input = randn(4, 24)
    input[1, 3] = torch.nan
    assert functional.layer_norm(input, 24).isnan().all(1).tolist() == [False, True, False, False]


@pytest.mark.kernels
def test_the_memory_saving_form_keeps_the_output_and_gives_the_same_gradients():
    tensors = [randn(5, 96, grad=True), (1 + 0.2 * randn(96)).requires_grad_(), randn(96, grad=True)]
    input, weight, bias = tensors
    with saved_tensors() as saved:
        out = functional.layer_norm(input, 96, weight, bias, memory_efficient=True)
    assert [tensor.data_ptr() for tensor in saved if tensor.shape == input.shape] == [out.data_ptr()]
    upstream = randn(5, 96)
    expected = torch.autograd.grad(F.layer_norm(input, (96,), weight, bias), tensors, upstream)
    torch.testing.assert_close(torch.autograd.grad(out, tensors, upstream), expected)


@pytest.mark.parametrize("norm", [functional.layer_norm, functional.rms_norm])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_weight_of_zero_gives_finite_gradients_in_the_memory_saving_form(norm, dtype):
    input, weight = randn(5, 32, dtype=dtype, grad=True), randn(32, dtype=dtype)
    weight[::2] = 0
    norm(input, 32, weight.requires_grad_(), memory_efficient=True).backward(randn(5, 32, dtype=dtype))
    assert input.grad.isfinite().all()
    assert weight.grad.isfinite().all()


def test_a_gradient_that_also_feeds_a_residual_branch(backend):
    input, upstream = randn(4, 64, grad=True), randn(4, 64)
    grads = [
        torch.autograd.grad(input + norm(input, (64,)), input, upstream) for norm in (functional.rms_norm, F.rms_norm)
    ]
    torch.testing.assert_close(*grads)


def test_rows_of_no_width(backend):
    input = randn(3, 0, grad=True)
    functional.layer_norm(input, 0).sum().backward()
    assert input.grad.shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: functional.layer_norm(x, 5), "normalized_shape"),
        (lambda x: functional.layer_norm(x, ()), "normalized_shape"),
        (lambda x: functional.rms_norm(x, 4, eps=-1.0), "eps"),
        (lambda x: functional.add_layer_norm(x, x, 4, dropout_p=1.5), "dropout_p"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(3, 4))
