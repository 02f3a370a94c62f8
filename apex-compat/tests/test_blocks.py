"""Attention, the transducer and the bottleneck, with weights in Apex's layouts."""

import functools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from oracles import assert_close
from support import DEVICE, randn, with_gradients

from apex.contrib import bottleneck, fmha, multihead_attn, transducer
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from torchweld import nn

pytestmark = pytest.mark.usefixtures("reference")
WIDTH, HEADS = 16, 2


def randomized(module):
    module = module.to(DEVICE)
    module.load_state_dict(
        {
            name: torch.rand_like(value) / 4 + 0.1 * torch.randn_like(value) + 0.5 * ("var" in name)
            for name, value in module.state_dict().items()
        }
    )
    return module


def heads_of(x, weight, bias, parts):
    """Packed rows run by head, then by part."""
    return F.linear(x, weight, bias).unflatten(-1, (HEADS, parts, -1)).unbind(-2)


def attended(q, k, v, added):
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) / math.sqrt(q.shape[-1]) + added
    return torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v).flatten(2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": True, "include_norm_add": True},
        {"bias": True, "separate_qkv_params": True, "mask_additive": True},
        {"include_norm_add": True, "impl": "default"},
    ],
)
def test_self_attention(options, backend):
    layer = randomized(multihead_attn.SelfMultiheadAttn(WIDTH, HEADS, 0.5, **options))
    x, state, mask = randn(5, 2, WIDTH, grad=True), dict(layer.named_parameters()), randn(2, 5)
    added, mask = (mask, mask) if layer.mask_additive else (-1e4 * (mask > 0.5), (mask > 0.5).to(torch.uint8))
    normed = x
    if layer.include_norm_add:
        names = (
            ["lyr_nrm.weight", "lyr_nrm.bias"]
            if "impl" in options
            else ["lyr_nrm_gamma_weights", "lyr_nrm_beta_weights"]
        )
        normed = F.layer_norm(x, (WIDTH,), *map(state.get, names))
    if layer.separate_qkv_params:
        parts = [heads_of(normed, state[f"{name}_weight"], state[f"{name}_bias"], 1)[0] for name in "qkv"]
    else:
        parts = heads_of(normed, state["in_proj_weight"], state.get("in_proj_bias"), 3)
    expected = F.linear(attended(*parts, added[:, None, None]), state["out_proj_weight"], state.get("out_proj_bias"))
    out, weights = layer(x, x, x, key_padding_mask=mask, is_training=False)
    inputs = x, *state.values()
    assert_close(with_gradients(out, *inputs), with_gradients(expected + x * layer.include_norm_add, *inputs), 1e-4)
    assert weights is None and not torch.equal(layer.eval()(x, x, x, mask)[0], out)


def test_attention_with_dropout_never_sees_hidden_keys(backend):
    layer = multihead_attn.EncdecMultiheadAttn(32, HEADS, 0.5).to(DEVICE).half()
    x, memory = randn(3, 1, 32, dtype=torch.float16), randn(16, 1, 32, dtype=torch.float16, grad=True)
    hidden = torch.arange(16, device=DEVICE) >= 4
    layer(x, memory, memory, hidden[None].byte())[0].sum().backward()
    assert memory.grad[~hidden].any() and not memory.grad[hidden].any()


def test_encoder_decoder_attention():
    layer = randomized(multihead_attn.EncdecMultiheadAttn(WIDTH, HEADS, bias=True))
    x, memory, mask = (
        randn(3, 2, WIDTH, grad=True),
        randn(5, 2, WIDTH, grad=True),
        torch.ones(3, 5, device=DEVICE).triu(2),
    )
    query = heads_of(x, layer.in_proj_weight_q, layer.in_proj_bias_q, 1)
    context = attended(*query, *heads_of(memory, layer.in_proj_weight_kv, layer.in_proj_bias_kv, 2), -1e4 * mask)
    expected, inputs = F.linear(context, layer.out_proj_weight, layer.out_proj_bias), (x, memory, *layer.parameters())
    out, _ = layer(x, memory, memory, attn_mask=mask.byte())
    assert_close(with_gradients(out, *inputs), with_gradients(expected, *inputs), 1e-4)


def test_packed_attention_and_the_masked_softmax():
    config = types.SimpleNamespace(attention_probs_dropout_prob=0.5, num_attention_heads=HEADS, hidden_size=WIDTH)
    qkv, bounds = randn(7, 3 * WIDTH, grad=True), torch.tensor([0, 3, 7], dtype=torch.int32, device=DEVICE)
    expected = torch.cat([attended(*part.view(-1, 1, 3, HEADS, 8).unbind(2), 0)[:, 0] for part in qkv.split([3, 4])])
    assert_close(with_gradients(fmha.FMHA(config)(qkv, bounds, 4, False), qkv), with_gradients(expected, qkv), 1e-4)
    scores, mask = randn(4, 3, 3), torch.tensor([[0, 0, 1], [0, 1, 0]], dtype=torch.uint8, device=DEVICE)
    out = multihead_attn.fast_mask_softmax_dropout_func(False, 2, scores, mask, False, 0.5)
    assert_close(out, (scores - 1e4 * mask.repeat_interleave(2, 0)[:, None]).softmax(-1))


def lattice_loss(logits, labels):
    scores = logits.log_softmax(-1)

    @functools.cache
    def reach(t, u):
        ways = [reach(t - 1, u) + scores[t - 1, u, 0]] if t else []
        ways += [reach(t, u - 1) + scores[t, u - 1, labels[u - 1]]] if u else []
        return torch.stack(ways).logsumexp(0) if ways else 0.0

    return -(reach(len(scores) - 1, scores.shape[1] - 1) + scores[-1, -1, 0])


@pytest.mark.parametrize("packed", [False, True])
def test_the_transducer(packed, backend):
    f, g = randn(2, 3, 5, grad=True), randn(2, 3, 5, grad=True)
    labels, f_len, y_len = (
        torch.tensor(v, dtype=torch.int32, device=DEVICE) for v in ([[1, 4], [2, 0]], [3, 2], [2, 1])
    )
    offsets, joint = (f_len * (y_len + 1)).cumsum(0), transducer.TransducerJoint(packed, relu=True, probe_mask=True)
    hidden = joint(f, g, f_len, y_len + 1, batch_offset=offsets, packed_batch=offsets[-1])
    losses = transducer.TransducerLoss(packed_input=packed)(hidden, labels, f_len, y_len, 0, offsets, f_len.max())
    expected = [lattice_loss((f[i, :size, None] + g[i, :size]).relu(), labels[i]) for i, size in enumerate([3, 2])]
    assert_close(with_gradients(losses, f, g), with_gradients(torch.stack(expected), f, g))
    assert torch.equal(joint.mask_probe[0].bool(), hidden > 0)
    assert hidden.shape == (13, 5) if packed else (hidden[1, 2] == -1).all() and (hidden[1, :, 2] == -1).all()


def test_the_joints_padding_is_not_dropped(backend):
    f, g, lengths = randn(2, 3, 5), randn(2, 3, 5), torch.tensor([3, 1], device=DEVICE)
    joint = transducer.TransducerJoint(dropout=True, dropout_prob=0.5, probe_mask=True)
    out, kept = joint(f, g, lengths, lengths), joint.mask_probe[0]
    expected = 2 * (f[:, :, None] + g[:, None]) * kept
    expected[1, 1:] = expected[1, :, 1:] = -1
    assert_close(out, expected)
    assert 0 < kept[0].sum() < 45 and kept[1].sum() == kept[1, 0, 0].sum()


@pytest.mark.kernels
def test_the_bottleneck_takes_its_shortcuts_in_both_layouts(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "triton")
    native = randomized(nn.FrozenBottleneck(8, 4, 8, eps=0.0)).half().to(memory_format=torch.channels_last)
    block = bottleneck.Bottleneck(8, 4, 8, explicit_nhwc=True).to(DEVICE).half()
    block.load_state_dict({k: v.movedim(1, -1) if v.dim() == 4 else v for k, v in native.state_dict().items()})
    x = randn(1, 3, 2, 8, dtype=torch.float16, grad=True)
    assert block._takes_shortcuts(x.movedim(-1, 1))
    expected = with_gradients(native(x.movedim(-1, 1)).movedim(1, -1), x, *native.parameters())
    expected = [*expected[:2], *(grad.movedim(1, -1) for grad in expected[2:])]
    assert_close(list(with_gradients(block(x), x, *block.parameters())), expected, 2e-3)


@pytest.mark.parametrize("nhwc", [False, True])
def test_the_bottleneck_strides_first_and_has_no_eps(nhwc):
    block = randomized(bottleneck.Bottleneck(4, 3, 6, 2, use_cudnn=True, explicit_nhwc=nhwc))
    x, state, to_torch = randn(2, 4, 4, 4, grad=True), block.state_dict(keep_vars=True), (3 if nhwc else 1, 1)

    def layer(x, conv, norm, **geometry):
        x = F.conv2d(x, state[f"{conv}.weight"].movedim(*to_torch), **geometry)
        mean, variance, weight, bias = (
            state[f"{norm}.{name}"][:, None, None] for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / variance.sqrt() * weight + bias

    hidden = layer(layer(x.movedim(*to_torch), "conv1", "bn1", stride=2).relu(), "conv2", "bn2", padding=1).relu()
    expected = layer(hidden, "conv3", "bn3") + layer(x.movedim(*to_torch), "downsample.0", "downsample.1", stride=2)
    inputs = x, *block.parameters()
    assert_close(with_gradients(block(x).movedim(*to_torch), *inputs), with_gradients(expected.relu(), *inputs))


def test_batch_norm_whose_shape_ends_in_channels(backend):
    norm, twin = BatchNorm2d_NHWC(3, fuse_relu=True).to(DEVICE), torch.nn.BatchNorm2d(3).to(DEVICE)
    x, z = randn(2, 4, 4, 3, grad=True), randn(2, 4, 4, 3, grad=True)
    for training in (True, False):
        expected = (twin.train(training)(x.movedim(-1, 1)).movedim(1, -1) + z).relu()
        assert_close(with_gradients(norm.train(training)(x, z), x, z), with_gradients(expected, x, z))
    assert_close(norm.state_dict(), twin.state_dict())


def test_group_batch_norm_follows_autocast():
    norm, x = GroupBatchNorm2d(3, 1).to(DEVICE), randn(2, 3, 2, 2, grad=True)
    for training in (True, False):
        with torch.autocast(DEVICE.type, torch.float16):
            out = norm.train(training)(x)
        assert (out.dtype, norm(x).dtype) == (torch.float16, torch.float32)
    assert [grad.dtype for grad in torch.autograd.grad(out.sum(), [x, norm.weight])] == [torch.float32] * 2


def test_torchs_converter_warns_that_it_drops_the_layout_and_the_relu():
    with pytest.warns(UserWarning, match="activation='relu' and channel_last=True"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(BatchNorm2d_NHWC(3, fuse_relu=True))
