"""Converted models give the originals' results, and really run our kernels."""

import pytest
import torch
from accelerate_support import FAMILIES, assert_twins_agree, batch, build, loss_and_gradients, randomized, twins
from support import DEVICE, HALF, OperatorCalls, randn

import torchweld

_GATED = {"RMSNorm", "gated MLP", "attention with rotary embedding", "output layer + loss"}
EXPECTED = {
    "bert": {
        "LayerNorm",
        "dense + activation",
        "dense + dropout + residual + norm",
        "attention",
        "output layer + loss",
    },
    "gpt2": {"LayerNorm", "MLP", "output layer + loss"},
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma2"], _GATED),
    "t5": {"RMSNorm", "MLP", "attention", "output layer + loss"},
    "t5-gated": {"RMSNorm", "gated MLP", "attention", "output layer + loss"},
    "vit": {"LayerNorm", "MLP", "attention"},
}
OPERATORS = {
    "LayerNorm": "norm_forward",
    "RMSNorm": "norm_forward",
    "MLP": "pointwise_forward",
    "dense + activation": "pointwise_forward",
    "gated MLP": "gated_forward",
    "attention with rotary embedding": "rotate",
    "output layer + loss": "linear_cross_entropy",
}


@pytest.mark.kernels
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_the_originals(family):
    models = twins(build(family), fuse_loss=family != "vit")
    report = torchweld.acceleration_report(models[0])
    assert set(report.fused.values()) - {"attention projection"} == EXPECTED[family]
    assert not report.skipped
    with OperatorCalls() as seen:
        assert_twins_agree(models, **batch(family))
    assert {OPERATORS[kind] for kind in EXPECTED[family] & OPERATORS.keys()} <= {call._opname for call in seen.calls}
    torch.testing.assert_close(*(model.eval()(**batch(family)).logits for model in models), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5-gated"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_it_is_as_accurate_as_the_original(family, autocast):
    models = twins(build(family), fuse_loss=True)
    exact = {name: value.clone() for name, value in loss_and_gradients(models[1], **batch(family)).items()}
    errors, dtypes = [], []
    for model in models:
        model.to(torch.float32 if autocast else HALF).zero_grad()
        with torch.autocast(DEVICE.type, HALF, enabled=autocast):
            loss = model(**batch(family)).loss
        loss.backward()
        dtypes.append(loss.dtype)
        errors.append(sum((param.grad - exact[name]).square().sum() for name, param in model.named_parameters()).sqrt())
    assert errors[0] <= 2 * errors[1]
    assert dtypes[0] == dtypes[1]


def test_timm_vision_transformer():
    timm = pytest.importorskip("timm")
    options = {"img_size": 8, "patch_size": 4, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 3}
    models = twins(randomized(timm.models.VisionTransformer(**options)))
    assert {"LayerNorm", "MLP"} <= set(torchweld.acceleration_report(models[0]).fused.values())
    assert_twins_agree(models, randn(2, 3, 8, 8))


def test_timm_norms_over_channels_are_skipped():
    timm = pytest.importorskip("timm")
    models = twins(randomized(timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=3)))
    report = torchweld.acceleration_report(models[0])
    assert "over the last dimension" in report.skipped["stem.1"]
    assert report.fused["stages.0.blocks.0.norm"] == "LayerNorm"
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_twins_agree(models, randn(1, 3, 32, 32))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_transformer(norm_first):
    models = twins(
        randomized(torch.nn.Transformer(16, 2, 1, 1, 24, 0.0, "gelu", batch_first=True, norm_first=norm_first))
    )
    kinds = set(torchweld.acceleration_report(models[0]).fused.values())
    assert kinds == {"transformer layer", "multi-head attention", "LayerNorm"}
    padding = torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    causal = torch.nn.Transformer.generate_square_subsequent_mask(4, DEVICE)
    assert_twins_agree(models, randn(2, 5, 16), randn(2, 4, 16), tgt_mask=causal, **masks)
