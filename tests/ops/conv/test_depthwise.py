"""What is particular to the depthwise convolution."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_same, channels_last, maker, randn, saved_tensors, with_gradients

from torchweld._bench.accuracy import check_case, evaluate
from torchweld._bench.cases import CASES
from torchweld._core.cards import card_of, standing_in
from torchweld._ops.conv.depthwise.api import depthwise_conv2d, is_faster

full = pytest.mark.full


def operands(batch, channels, height, width, window):
    input = channels_last(randn(batch, channels, height, width)).requires_grad_()
    return input, randn(channels, 1, window, window, grad=True), randn(channels, grad=True)


def assert_equals_torch(input, weight, bias, padding):
    wanted = [tensor for tensor in (input, weight, bias) if tensor is not None]
    exact = F.conv2d(
        input.double(), weight.double(), bias if bias is None else bias.double(), 1, padding, 1, len(weight)
    )
    ours = depthwise_conv2d(input, weight, bias, padding)
    torch.testing.assert_close(
        with_gradients(ours, *wanted), with_gradients(exact.float(), *wanted), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize(
    ("window", "padding", "size"),
    [
        (3, "valid", (3, 10)),
        (3, (2, 0), (1, 3)),
        (3, (0, 2), (4, 13)),
        (7, 3, (1, 1)),
        pytest.param(5, (4, 1), (2, 16), marks=full),
        pytest.param(7, 6, (2, 9), marks=full),
        pytest.param(7, 0, (8, 21), marks=full),
    ],
)
def test_any_padding(window, padding, size, backend, poison):
    input, weight, _ = operands(2, 3, *size, window)
    assert_equals_torch(input, weight, None, padding)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("window", "padding"), [(3, 1), pytest.param(3, 2, marks=full), pytest.param(7, 3, marks=full)]
)
def test_a_tall_image_is_cut_into_bands(window, padding, poison):
    assert_equals_torch(*operands(1, 3, 23, 8, window), padding)


@pytest.mark.kernels
def test_a_thread_sums_the_weights_gradient_over_several_strips(poison):
    with standing_in(card_of(DEVICE)._replace(multiprocessors=1)):
        assert_equals_torch(*operands(3, 130, 2, 15, 3), 1)


@pytest.mark.kernels
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_gradient_has_its_operands_dtype_and_layout(layout, poison):
    input, weight, bias = operands(2, 4, 3, 5, 3)
    weight, bias = weight.clone(memory_format=layout), bias.to(HALF)
    out, *grads = with_gradients(depthwise_conv2d(input, weight, bias, 1, HALF), input, weight, bias)
    assert (out.dtype, out.stride()) == (HALF, input.stride())
    assert [(grad.dtype, grad.stride()) for grad in grads] == [(x.dtype, x.stride()) for x in (input, weight, bias)]


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_may_go_unused(used, backend, poison):
    input, weight, bias = operands(1, 4, 3, 5, 3)
    ours = depthwise_conv2d(input, weight, bias, 1, passthrough=True)
    exact = F.conv2d(input.double(), weight.double(), bias.double(), padding=1, groups=4).float(), input
    torch.testing.assert_close(with_gradients(ours[used], input), with_gradients(exact[used], input))


@pytest.mark.kernels
def test_a_frozen_layer_does_not_keep_its_input():
    input, weight, bias = operands(1, 4, 2, 5, 3)
    with saved_tensors() as saved:
        depthwise_conv2d(input, weight.detach(), bias.detach(), 1)
    assert input.shape not in [tensor.shape for tensor in saved]


@pytest.mark.parametrize(
    ("size", "window", "padding", "message"),
    [(8, 4, 1, "weight must"), (8, 9, 4, "weight must"), (8, 3, 3, "padding must"), (4, 7, 1, "input must hold")],
)
def test_other_forms_are_refused(size, window, padding, message):
    with pytest.raises(ValueError, match=message):
        depthwise_conv2d(*operands(1, 2, size, size, window), padding)


def test_is_faster_only_for_forms_that_it_computes():
    input, weight = randn(1, 96, 8, 8), randn(96, 1, 7, 7)
    assert is_faster(input, weight, (1, 1), (3, 3), (1, 1))
    assert is_faster(input, weight, 1, "same", [1])
    assert not is_faster(input, weight, 2, 3, 1)
    assert not is_faster(input, weight, 1, 3, 2)
    assert not is_faster(input, weight, 1, 7, 1)
    assert not is_faster(input[0], weight, 1, 3, 1)
    assert not is_faster(input.double(), weight.double(), 1, 3, 1)
    for shape in [(192, 1, 7, 7), (96, 2, 7, 7), (96, 1, 7, 1), (96, 1, 7), (96, 1, 3, 3)]:
        assert not is_faster(input, randn(*shape), 1, 0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(32, 96, 56, 56, 7), (128, 768, 7, 7, 7), (2, 72, 101, 150, 5), (64, 144, 30, 30, 3)]
)
def test_real_sizes_are_accurate_and_repeatable(shape, dtype):
    case = CASES["depthwise_conv2d-residual"]
    inputs = case.inputs(maker(dtype), *shape)
    assert_same(check_case(case, inputs), evaluate(case.ours, inputs)[0])
