"""`TransformerLayer` against torch's encoder layer."""

import pytest
import torch
from support import DEVICE, HALF, assert_same, randn, saved_tensors

from torchweld import nn

BATCH, LENGTH, WIDTH, HEADS = 3, 5, 16, 2


def twins(dropout=0.0, **options):
    ours, theirs = (
        layer(WIDTH, HEADS, 24, dropout, device=DEVICE, **options)
        for layer in (nn.TransformerLayer, torch.nn.TransformerEncoderLayer)
    )
    for param in theirs.parameters():
        torch.nn.init.normal_(param, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_twins_agree(layers, src, *masks, **options):
    upstream = torch.randn_like(src)
    results = [
        [out := layer(src, *masks, **options), *torch.autograd.grad(out, [src, *layer.parameters()], upstream)]
        for layer in layers
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def padding_mask():
    return torch.arange(LENGTH, device=DEVICE) >= torch.tensor([[5], [2], [4]], device=DEVICE)


def causal_mask():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "batch_first": True, "activation": "gelu"},
        {"bias": False, "activation": torch.nn.SiLU(), "layer_norm_eps": 0.1},
    ],
)
def test_equals_torchs_layer(options, backend):
    shape = (BATCH, LENGTH) if options.get("batch_first") else (LENGTH, BATCH)
    assert_twins_agree(twins(**options), randn(*shape, WIDTH, grad=True), None, padding_mask())


@pytest.mark.parametrize(
    ("masks", "is_causal"),
    [
        (lambda: [causal_mask()], True),
        (lambda: [causal_mask(), padding_mask()], True),
        (lambda: [causal_mask().flip(0)], False),
        (lambda: [randn(BATCH * HEADS, LENGTH, LENGTH), randn(BATCH, LENGTH)], False),
    ],
)
def test_masks(masks, is_causal):
    assert_twins_agree(twins(batch_first=True), randn(BATCH, LENGTH, WIDTH, grad=True), *masks(), is_causal=is_causal)


def test_an_unbatched_sequence():
    assert_twins_agree(twins(), randn(LENGTH, WIDTH, grad=True), None, padding_mask()[1])


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_sequence_of_padding_alone_attends_to_nothing(dtype):
    layer, padding = twins(batch_first=True)[0].to(dtype), padding_mask()
    padding[1] = True
    src = randn(BATCH, LENGTH, WIDTH, dtype=dtype, grad=True)
    out = layer(src, None, padding)
    grads = torch.autograd.grad(out, [src, *layer.parameters()], torch.randn_like(out))
    assert all(grad.isfinite().all() for grad in grads)
    torch.nn.init.zeros_(layer.self_attn.out_proj.weight)
    assert_same(out[1], layer(src, None, padding)[1])


def test_eval_has_no_dropout_and_no_rescaling(backend):
    ours, theirs = twins(0.5, batch_first=True)
    src = randn(BATCH, LENGTH, WIDTH, grad=True)
    assert not torch.equal(ours(src), ours(src))
    assert_twins_agree((ours.eval(), theirs.eval()), src)


def test_inside_torchs_encoder_at_inference():
    ours, theirs = (torch.nn.TransformerEncoder(layer, 2).eval() for layer in twins(batch_first=True))
    src, padding = randn(BATCH, LENGTH, WIDTH), padding_mask()
    with torch.no_grad():
        results = [encoder(src, src_key_padding_mask=padding)[~padding] for encoder in (ours, theirs)]
    torch.testing.assert_close(*results)


@pytest.mark.kernels
@pytest.mark.parametrize(("option", "width_saved"), [("recompute_norm", 2 * WIDTH), ("recompute_activation", 64)])
def test_recomputing_keeps_less_for_backward(option, width_saved):
    def kept_bytes(**options):
        layer = nn.TransformerLayer(WIDTH, HEADS, 64, norm_first=True, device=DEVICE, **options)
        with saved_tensors() as saved:
            layer(randn(LENGTH, BATCH, WIDTH, grad=True))
        weights = {param.data_ptr() for param in layer.parameters()}
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
        return sum(size for address, size in storages.items() if address not in weights)

    assert kept_bytes() - kept_bytes(**{option: True}) == 4 * BATCH * LENGTH * width_saved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nhead": 3}, "multiple of nhead"),
        ({"activation": torch.sin}, "activation"),
        ({"attention_dropout": 2}, "attention"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.TransformerLayer(**{"d_model": WIDTH, "nhead": HEADS, **options})
