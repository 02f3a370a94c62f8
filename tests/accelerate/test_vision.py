"""Batch norm + residual + ReLU and group norm + SiLU, in torchvision's and timm's blocks and in unseen ones."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate_support import assert_twins_agree, randomized, twins
from support import OperatorCalls, channels_last, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweld

pytestmark = pytest.mark.kernels
resnet = pytest.importorskip("torchvision.models.resnet")
timm_resnet = pytest.importorskip("timm.models.resnet")
timm_layers = pytest.importorskip("timm.layers")


class AtenCalls(OperatorCalls):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and any(torch.is_tensor(arg) and arg.dim() == 4 for arg in args):
            self.calls[operator._opname.rstrip("_")] = args
        return operator(*args, **kwargs or {})


def unfused_ops(model, *inputs):
    with AtenCalls() as seen:
        model(*inputs)
    return {name for name in seen.calls if name in ("add", "relu", "silu") or "norm" in name}


class Diffusion(nn.Module):
    """It branches on a shape, and takes a second input."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.act = nn.GroupNorm(2, 8), nn.GroupNorm(4, 8), nn.SiLU()
        self.conv, self.time = nn.Conv2d(8, 8, 1), nn.Linear(3, 8)

    def forward(self, x, time=None):
        assert x.shape[1] == 8
        x = self.conv(self.act(self.norm1(x)))
        return F.silu(self.norm2(x if time is None else x * self.time(time)[:, :, None, None]))


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.BatchNorm2d(8) for _ in range(3))

    def forward(self, x):
        return torch.relu(x + self.third(F.relu(self.first(x) + self.second(x.sin()))))


def shortcut():
    return nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))


BLOCKS = {
    "torchvision-basic": lambda: resnet.BasicBlock(8, 8),
    "torchvision-bottleneck": lambda: resnet.Bottleneck(8, 4, 2, shortcut()),
    "timm-basic": lambda: timm_resnet.BasicBlock(8, 16, 2, shortcut()),
    "timm-bottleneck": lambda: timm_resnet.Bottleneck(8, 2),
    "timm-norm-act": lambda: nn.Sequential(
        timm_layers.BatchNormAct2d(8), timm_layers.GroupNormAct(8, 2, act_layer=nn.SiLU)
    ),
    "diffusion": Diffusion,
    "two-branches": TwoBranches,
}


@pytest.mark.parametrize("build", BLOCKS.values(), ids=BLOCKS)
def test_blocks_agree_and_leave_nothing_unfused(build):
    # Torch 2.11's own CPU group norm crashes on a channels-last input that needs no gradient.
    models, input = twins(randomized(build())), channels_last(randn(3, 8, 4, 4)).requires_grad_()
    for training in (True, False):
        assert_twins_agree([model.train(training) for model in models], input)
        torch.testing.assert_close(*(model.state_dict() for model in models))
    assert unfused_ops(models[0], input) == set() != unfused_ops(models[1], input)


@pytest.mark.parametrize("build", [resnet.resnet50, timm_resnet.resnet18])
def test_a_whole_resnet_converts_its_stem_and_every_block(build):
    with torch.device("meta"):
        model = build()
    report = torchweld.acceleration_report(torchweld.accelerate(model))
    blocks = [name for name, module in model.named_modules() if hasattr(module, "conv2")]
    assert {report.fused[name] for name in blocks} == {"BatchNorm + activation, BatchNorm + residual + activation"}
    assert (report.fused[""], report.fused["layer4.0.downsample.1"]) == ("BatchNorm + activation", "BatchNorm")
    assert not report.skipped


def test_hooks_direct_calls_and_copies_get_real_tensors():
    ours, plain = twins(randomized(resnet.BasicBlock(8, 8)))
    ours, input, seen = pickle.loads(pickle.dumps(copy.deepcopy(ours))), randn(2, 8, 3, 3), []
    torch.testing.assert_close(ours.bn1(input), plain.bn1(input))
    for model in (ours, plain):
        with model.bn2.register_forward_hook(lambda module, args, out: seen.append(out.clone())):
            model(input)
        with model.relu.register_forward_pre_hook(lambda module, args: seen.append(args[0].clone())):
            model(input)
    torch.testing.assert_close(seen[:3], seen[3:])


class Switching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.after = nn.BatchNorm2d(8), F.relu
        self.checkpointed = False

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(lambda x: self.after(self.norm(x)), x, use_reentrant=False)
        return self.after(self.norm(x))


@pytest.mark.parametrize(
    "changes",
    [
        {"checkpointed": True},
        {"after": lambda x: x},
        {"after": lambda x: (2 * x).tanh() - x[:1]},
        {"after": lambda x: F.silu(x + torch.ones(x.shape, device=x.device))},
    ],
)
def test_a_block_that_leaves_the_traced_path_stays_right(changes):
    models = twins(randomized(Switching()))
    for model in models:
        vars(model).update(changes)
    assert_twins_agree(models, randn(2, 8, 3, 3))


def test_a_use_that_the_fused_pass_has_made_impossible_raises():
    model = torchweld.accelerate(randomized(Switching()))
    model.after = lambda x: F.relu(x) + x
    with pytest.raises(RuntimeError, match="uses a norm's result twice"):
        model(randn(2, 8, 3, 3))


def test_a_norm_that_casts_is_skipped():
    class Casting(nn.GroupNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    report = torchweld.acceleration_report(torchweld.accelerate(nn.Sequential(Casting(2, 8), nn.SiLU())))
    assert (report.fused, report.skipped) == ({}, {"0": "its forward does more than a norm and an activation"})
