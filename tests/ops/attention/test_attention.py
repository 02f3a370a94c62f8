"""Packed attention, and multi-head attention against torch's."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, maker, randn, run_python, saved_tensors, with_gradients

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.cases import CASES


def bounds(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.sampled(one_in=2)
def test_cross_attention_with_empty_sequences_and_spare_tokens(is_causal, backend, poison):
    lengths, key_lengths = [3, 0, 70, 2, 1], [40, 5, 33, 0, 1]
    tensors = randn(80, 2, 8, grad=True), randn(81, 1, 8, grad=True), randn(81, 1, 8, grad=True)
    out = functional.varlen_attention(*tensors, bounds(*lengths), bounds(*key_lengths), is_causal=is_causal, scale=0.3)
    sequences = [
        tensor.transpose(0, 1).split(sizes, 1)
        for tensor, sizes in zip(tensors, [[*lengths, 4], [*key_lengths, 2], [*key_lengths, 2]], strict=True)
    ]
    parts = [
        F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=0.3, enable_gqa=True)
        if index in (0, 2, 4)
        else q * 0
        for index, (q, k, v) in enumerate(zip(*sequences, strict=True))
    ]
    torch.testing.assert_close(
        with_gradients(out, *tensors), with_gradients(torch.cat(parts, 1).transpose(0, 1), *tensors)
    )


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_that_is_not_positive(scale, backend):
    tensors = [randn(5, 1, 8, grad=True) for _ in range(3)]
    query, key, value = (tensor.transpose(0, 1) for tensor in tensors)
    expected = ((query @ key.mT * scale).softmax(-1) @ value).transpose(0, 1)
    out = functional.varlen_attention(*tensors, bounds(5), scale=scale)
    torch.testing.assert_close(with_gradients(out, *tensors), with_gradients(expected, *tensors))


@pytest.mark.parametrize("size", [1, 40, 128, 256])
def test_any_head_size(size, poison):
    case = CASES["varlen_attention-causal-dropout"]
    check_case(case, case.inputs(maker(HALF), 90, 2, 1, 1, size))


@pytest.mark.kernels
def test_what_is_kept_for_backward_is_linear_in_the_length():
    query = randn(130, 1, 8, grad=True)
    with saved_tensors() as saved:
        functional.varlen_attention(query, query, query, bounds(130), dropout_p=0.1)
    assert max(tensor.numel() for tensor in saved) == query.numel()


@pytest.mark.parametrize("offsets", [[1, 4], [0, 3, 2], [0, 5]])
def test_bad_boundaries_are_reported(offsets):
    if DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="must rise from 0 to at most 4"):
            functional.varlen_attention(*[randn(4, 1, 8)] * 3, torch.tensor(offsets))
        return
    call = f"varlen_attention(*[torch.ones(4, 1, 8).cuda()] * 3, torch.tensor({offsets}).cuda()).cpu()"
    assert "device-side assert" in run_python("-c", f"import torch; from torchweld.functional import *; {call}").stderr


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_packed_layer_equals_its_sequences_one_by_one(is_causal, backend):
    layer, src = nn.TransformerLayer(16, 2, 24, 0.0, norm_first=is_causal, device=DEVICE), randn(9, 16, grad=True)
    packed = layer(src, is_causal=is_causal, cu_seqlens=bounds(4, 5))
    separate = torch.cat([layer(part, is_causal=is_causal) for part in src.split([4, 5])])
    torch.testing.assert_close(*(with_gradients(out, src, *layer.parameters()) for out in (packed, separate)))
    with pytest.raises(ValueError, match="packed batch"):
        layer(src, src_key_padding_mask=torch.zeros(9, device=DEVICE), cu_seqlens=bounds(4, 5))


def twins(**options):
    ours, theirs = (library.MultiheadAttention(12, 3, device=DEVICE, **options) for library in (nn, torch.nn))
    for param in theirs.parameters():
        torch.nn.init.normal_(param, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("options", "shapes", "masks"),
    [
        ({}, [(5, 2, 12)], lambda: {"attn_mask": randn(6, 5, 5), "average_attn_weights": False}),
        ({"bias": False, "batch_first": True}, [(2, 5, 12), (2, 7, 12)], lambda: {"key_padding_mask": randn(2, 7) > 1}),
        ({"kdim": 4, "vdim": 6}, [(5, 2, 12), (3, 2, 4), (3, 2, 6)], dict),
        ({}, [(5, 12)], lambda: {"attn_mask": torch.ones(5, 5, device=DEVICE).triu(1).bool(), "is_causal": True}),
        ({"add_bias_kv": True, "add_zero_attn": True}, [(5, 2, 12)], dict),
    ],
)
def test_multihead_attention_equals_torchs(options, shapes, masks, need_weights, backend):
    tensors, masks, outcomes = [randn(*shape, grad=True) for shape in shapes], masks(), []
    for module in twins(**options):
        out, weights = module(*[*tensors, tensors[-1], tensors[-1]][:3], need_weights=need_weights, **masks)
        outcomes.append([weights, *with_gradients(out, *tensors, *module.parameters())])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def test_the_norm_and_residual_form_of_self_attention(backend):
    module, input = (
        nn.MultiheadAttention(12, 3, 0.5, device=DEVICE, norm_residual=True).eval(),
        randn(5, 2, 12, grad=True),
    )
    normed = F.layer_norm(input, (12,))
    expected = input + torch.nn.MultiheadAttention.forward(module, normed, normed, normed)[0]
    out = module(input, input, input, need_weights=False)[0]
    torch.testing.assert_close(with_gradients(out, input), with_gradients(expected, input))
