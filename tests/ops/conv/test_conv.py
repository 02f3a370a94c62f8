"""What is particular to fused convolutions and the frozen bottleneck."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, channels_last, maker, randn, saved_tensors, with_gradients

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._ops.conv.convolution.cases import BOTTLENECK


@pytest.mark.parametrize("activation", ["relu", "identity"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("given", ["bias", "scale bias", "bias mask", "residual", "scale bias residual mask"])
def test_each_epilogue_equals_its_formula(given, layout, activation, backend, poison):
    input, weight = layout(randn(2, 4, 7, 6)).requires_grad_(), randn(6, 2, 3, 2, grad=True)
    geometry = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}
    out = F.conv2d(input, weight, **geometry)
    parts = {"scale": randn(6), "bias": randn(6, grad=True), "residual": randn(*out.shape, grad=True)}
    parts |= {"mask": (randn(2, 1, *out.shape[2:]) > 0).to(torch.int8)}
    parts = {name: parts[name] for name in given.split()}
    ours = functional.conv2d(input, weight, **geometry, **parts, activation=activation)
    scale, bias = (
        parts.get(name, out.new_full((1,), none))[:, None, None] for name, none in [("scale", 1), ("bias", 0)]
    )
    out = (out * scale + bias + parts.get("residual", 0)) * parts.get("mask", 1)
    wanted = [input, weight, *(part for part in parts.values() if part.requires_grad)]
    expected = with_gradients(out.relu() if activation == "relu" else out, *wanted)
    torch.testing.assert_close(with_gradients(ours, *wanted), expected, rtol=1e-5, atol=1e-5)
    assert ours.is_contiguous() == input.is_contiguous()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("Conv1d", (4, 9), {"padding": 2, "padding_mode": "reflect"}),
        ("Conv2d", (2, 4, 5, 5), {"padding": "same", "bias": False}),
        ("Conv3d", (2, 4, 3, 4, 5), {"groups": 2}),
    ],
)
def test_modules_follow_torch(name, shape, options, backend):
    theirs = getattr(torch.nn, name)(4, 6, 3, device=DEVICE, **options)
    ours, input = getattr(nn, name)(4, 6, 3, device=DEVICE, activation="relu", **options), randn(*shape, grad=True)
    ours.load_state_dict(theirs.state_dict())
    expected = with_gradients(theirs(input).relu(), input, *theirs.parameters())
    torch.testing.assert_close(with_gradients(ours(input), input, *ours.parameters()), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 4, 12])
@pytest.mark.parametrize(("stride", "padding"), [(2, 0), ((2, 4), "valid"), ([3], (0, 0)), (2, (0, 1))])
def test_a_strided_pointwise_convolution_of_few_channels_has_the_right_gradients(channels, stride, padding):
    input, weight = channels_last(randn(2, channels, 16, 16)).requires_grad_(), randn(4, channels, 1, 1, grad=True)
    exact = F.conv2d(input.double(), weight.double(), None, stride, padding).float()
    ours = functional.conv2d(input, weight, None, stride, padding)
    results = (with_gradients(out, input, weight) for out in (ours, exact))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert ours.is_contiguous() == F.conv2d(input, weight, None, stride, padding).is_contiguous()


def test_a_narrow_strided_bottleneck_has_the_right_gradients_channels_last():
    block = nn.FrozenBottleneck(4, 3, 6, 2, stride_first=True, device=DEVICE)
    input = randn(2, 4, 16, 16)
    results = (with_gradients(block(layout), *block.parameters()) for layout in (channels_last(input), input))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.kernels
def test_the_output_before_the_epilogue_is_not_kept():
    with saved_tensors() as saved:
        out = nn.Conv2d(2, 5, 1, device=DEVICE, activation="relu")(randn(2, 2, 3, 3))
    assert [tensor.data_ptr() for tensor in saved if tensor.shape == out.shape] == [out.data_ptr()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 2}, "weight must be"),
        ({"scale": torch.ones(5, requires_grad=True, device=DEVICE)}, "use channel_affine"),
        ({"mask": torch.ones(1, device=DEVICE)}, "mask must be bool"),
        ({"residual": torch.ones(2, 5, device=DEVICE)}, "residual must have shape"),
        ({"activation": "gelu"}, "activation must be one of"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        functional.conv2d(randn(2, 4, 3, 3), randn(5, 4, 1, 1), **changes)


@pytest.mark.parametrize(("in_channels", "stride"), [(16, 1), (6, 2)])
def test_the_bottleneck_equals_torchvisions_in_evaluation(in_channels, stride, backend, poison):
    resnet = pytest.importorskip("torchvision.models.resnet")
    shortcut = torch.nn.Sequential(resnet.conv1x1(in_channels, 16, stride), torch.nn.BatchNorm2d(16))
    theirs = resnet.Bottleneck(in_channels, 4, stride, shortcut if stride > 1 else None, groups=2, dilation=2)
    for value in theirs.to(DEVICE).eval().state_dict().values():
        if value.dim() == 1:
            value.uniform_(0.3, 1.0)
    ours = nn.FrozenBottleneck(in_channels, 8, 16, stride, groups=2, dilation=2).to(DEVICE)
    ours.load_state_dict(theirs.state_dict())
    input = channels_last(randn(2, in_channels, 5, 6)).requires_grad_()
    results = [with_gradients(block(input), input, block.conv1.weight) for block in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("hooked", [None, "conv1", "conv3", "bn3"])
def test_the_bottleneck_in_16_bits_gives_its_input_the_whole_gradient(hooked):
    case, calls = BOTTLENECK, []
    inputs = case.inputs(maker(HALF), 2, 32, 4, 5)
    for name, margin in (("bn1", 1.0), ("bn2", 1.0), ("bn3", 20.0)):  # So that no rounding flips a ReLU.
        norm = inputs["block"].get_submodule(name)
        norm.weight.mul_(margin / 20), norm.bias.fill_(margin), norm.bias[::3].neg_()
    if hooked:
        inputs["block"].get_submodule(hooked).register_forward_hook(lambda *_: calls.append(hooked))
    check_case(case, inputs)
    assert calls == [hooked] * bool(hooked)


@pytest.mark.host
@pytest.mark.parametrize("autocast", [False, True])
def test_a_shallow_volume_in_bf16_on_a_cpu_gives_its_filters_the_right_gradient(autocast, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    dtype = torch.float32 if autocast else torch.bfloat16
    input, weight = torch.randn(2, 16, 2, 3, 2, dtype=dtype), torch.randn(16, 16, 3, 3, 3, dtype=dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = functional.conv3d(input, weight, padding=1, activation="identity")
    exact = F.conv3d(input.double(), weight.double(), padding=1)
    actual, expected = (torch.autograd.grad(result.sum(), weight)[0].float() for result in (out, exact))
    assert out.dtype == torch.bfloat16
    assert torch.dist(actual, expected) < 0.01 * expected.norm()
