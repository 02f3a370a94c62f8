"""Batch and group norms with what follows them, convolutions, and the strides of all that leaves a step."""

import pytest
import torch
import torch.nn.functional as F
from architectures import randomized
from layer_support import assert_agree, assert_as_accurate, kinds, layer, left, results, twins
from support import DEVICE, HALF, channels_last, randn
from torch import nn

pytestmark = pytest.mark.kernels
torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
resnet, timm_resnet = torchvision.models.resnet, timm.models.resnet


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.BatchNorm2d(8) for _ in range(3))

    def forward(self, x):
        return torch.relu(x + self.third(F.relu(self.first(x) + self.second(x))))


def shortcut():
    return nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))


def frozen(channels):
    norm = torchvision.ops.FrozenBatchNorm2d(channels)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    return norm


BLOCKS = {
    "torchvision-basic": lambda: resnet.BasicBlock(8, 8),
    "torchvision-bottleneck": lambda: resnet.Bottleneck(8, 4, 2, shortcut()),
    "timm-bottleneck": lambda: timm_resnet.Bottleneck(8, 2, base_width=256),
    "frozen": lambda: resnet.BasicBlock(8, 8, norm_layer=frozen),
    "timm-norm-act": lambda: nn.Sequential(
        timm.layers.BatchNormAct2d(8, act_layer=nn.ReLU6), timm.layers.GroupNormAct(8, 2, act_layer=nn.Hardswish)
    ),
    "convolution-bias": lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.LeakyReLU(0.1), nn.MaxPool2d(2)),
    "two-branches": TwoBranches,
    "convnext": lambda: timm.models.convnext.ConvNeXtBlock(8, ls_init_value=1.0),
    "convnext-1x1": lambda: timm.models.convnext.ConvNeXtBlock(8, conv_mlp=True, ls_init_value=1.0),
}


@pytest.mark.combinations
@pytest.mark.parametrize("mode", ["train", "eval", "autocast"])
@pytest.mark.parametrize("build", BLOCKS.values(), ids=BLOCKS)
def test_blocks_agree_and_leave_nothing_to_torch(build, mode):
    models = twins(randomized(build()).to(DEVICE, memory_format=torch.channels_last).train(mode != "eval"))
    input = channels_last(randn(3, 8, 4, 4, dtype=HALF if mode == "autocast" else torch.float32))
    (assert_as_accurate if mode == "autocast" else assert_agree)(models, input)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-2, atol=1e-2)
    assert not left(models[0])


def test_a_residuals_gradient_joins_that_of_a_1_x_1_convolution():
    block = randomized(resnet.Bottleneck(8, 2))
    models = twins(block.to(DEVICE, memory_format=torch.channels_last))
    input = channels_last(randn(8, 8, 6, 6, dtype=HALF))
    exact = results(models[1], input.float())["inputs"][0]
    ours, plain = (torch.dist(results(model, input, autocast=True)["inputs"][0], exact) for model in models)
    assert ours <= 2 * plain
    assert all(param.grad.stride() == param.stride() for param in models[0].parameters())


def test_a_resnets_stem_is_fused():
    stem = {"bn": nn.BatchNorm2d(8), "blocks": nn.Sequential(resnet.BasicBlock(8, 8), resnet.BasicBlock(8, 8))}
    models = twins(layer(lambda self, x: self.blocks(F.relu(self.bn(x))), **stem))
    assert_agree(models, randn(2, 8, 3, 3))
    assert not left(models[0])


PATCHES = {
    "square": (lambda: nn.Conv2d(3, 8, 8, 8), lambda n: randn(n, 3, 16, 8 * n)),
    "cropped, no bias": (lambda: nn.Conv2d(3, 8, (16, 4), (16, 4), bias=False), lambda n: randn(n, 3, 35, 4 * n + 3)),
    "channels-last": (lambda: nn.Conv2d(3, 8, 8, 8), lambda n: channels_last(randn(n, 3, 16, 8 * n))),
    "video": (lambda: nn.Conv3d(3, 8, (2, 8, 4), (2, 8, 4)), lambda n: randn(n, 3, 4, 8, 4 * n)),
    "sound": (lambda: nn.Conv1d(1, 8, 64, 64), lambda n: randn(n, 1, 64 * n + 5)),
}


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(("build", "make_input"), PATCHES.values(), ids=PATCHES)
def test_a_patch_embedding_is_a_product(build, make_input):
    models = twins(layer(lambda self, x: self.norm(self.patches(x).flatten(2).mT), patches=build()))
    for size in (2, 3, 4):
        assert_as_accurate(models, make_input(size))
        assert "patch embedding" in kinds(models[0])


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("options", [{"stride": 4}, {"padding": 1}, {"dilation": 2}, {"groups": 3}], ids=str)
def test_other_convolutions_are_not_taken_for_one(options):
    patches = nn.Conv2d(3, 6, 8, **{"stride": 8} | options)
    models = twins(layer(lambda self, x: F.gelu(self.patches(x)), patches=patches))
    assert_as_accurate(models, randn(2, 3, 16, 16))
    assert "patch embedding" not in kinds(models[0])


def transposed(*shape):
    return randn(*shape[:-2], shape[-1], shape[-2]).mT


STRIDES = {
    "batch norm of tokens": (lambda: nn.BatchNorm1d(8), lambda: transposed(4, 8, 3)),
    "and an activation": (lambda: nn.Sequential(nn.BatchNorm1d(8), nn.GELU()), lambda: transposed(4, 8, 3)),
    "group norm": (lambda: nn.GroupNorm(2, 8), lambda: channels_last(randn(2, 8, 3, 3))),
    "group norm of tokens": (lambda: nn.GroupNorm(2, 8), lambda: transposed(2, 8, 3)),
    "layer norm": (lambda: nn.LayerNorm(8), lambda: randn(3, 2, 8).transpose(0, 1)),
    "RMS norm": (lambda: nn.RMSNorm(8), lambda: randn(3, 2, 8).transpose(0, 1)),
    "written norm": (lambda: timm.layers.RmsNorm(8), lambda: randn(3, 2, 8).transpose(0, 1)),
    "residual": (lambda: layer(lambda self, x: x + self.c(self.a(x))), lambda: randn(3, 2, 8).transpose(0, 1)),
    "branch first": (lambda: layer(lambda self, x: self.c(self.a(x)) + x), lambda: transposed(2, 3, 8)),
    "activation": (lambda: layer(lambda self, x: F.silu(x[:, ::2])), lambda: transposed(2, 4, 8)),
}


@pytest.mark.parametrize(("build", "make_input"), STRIDES.values(), ids=STRIDES)
def test_results_have_torchs_strides(build, make_input):
    assert_agree(twins(randomized(build()).to(DEVICE)), make_input())


def test_group_norm_before_pooling():
    """With a layout that torch's group norm would not give, the gradient of torch's pooling is wrong on a GPU."""
    pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    models = twins(
        layer(lambda self, x: x + (self.pool(y := self.groups(x)) - y), groups=nn.GroupNorm(1, 8), pool=pool)
    )
    assert_agree(models, channels_last(randn(2, 8, 5, 5)))
    assert "GroupNorm" in kinds(models[0])
