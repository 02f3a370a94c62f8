"""Apex's modules under tracers, TorchScript and exporters."""

import pytest
import torch
from recorders import check_recording, export, fx, newer_onnx, older_onnx, script, trace
from support import DEVICE, randn

from apex import fused_dense, mlp, normalization, parallel
from apex.contrib import bottleneck, group_norm, groupbn, layer_norm, multihead_attn

pytestmark = pytest.mark.filterwarnings("ignore")


class SelfAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = multihead_attn.SelfMultiheadAttn(8, 2, bias=True, include_norm_add=True)

    def forward(self, input):
        return self.attention(input, input, input, is_training=False)[0]


SCRIPTABLE = {
    "FusedLayerNorm": (lambda: normalization.FusedLayerNorm(8), (2, 8)),
    "FusedLayerNorm-bare": (lambda: normalization.FusedLayerNorm((2, 8), elementwise_affine=False), (2, 8)),
    "FusedRMSNorm": (lambda: normalization.FusedRMSNorm(8), (2, 8)),
    "MixedFusedLayerNorm": (lambda: normalization.MixedFusedLayerNorm(8).double(), (2, 8)),
    "MixedFusedRMSNorm": (lambda: normalization.MixedFusedRMSNorm(8), (2, 8)),
    "FastLayerNorm": (lambda: layer_norm.FastLayerNorm(8), (2, 8)),
    "GroupNorm": (lambda: group_norm.GroupNorm(2, 4, act="swish"), (4, 2, 2)),
    "FusedDense": (lambda: fused_dense.FusedDense(8, 4), (8,)),
    "FusedDenseGeluDense": (lambda: fused_dense.FusedDenseGeluDense(8, 4, 2), (8,)),
}
MODULES = SCRIPTABLE | {
    "MLP": (lambda: mlp.MLP([8, 4, 2]), (8,)),
    "SyncBatchNorm": (lambda: parallel.SyncBatchNorm(4), (4, 2, 2)),
    "BatchNorm2d_NHWC": (lambda: groupbn.BatchNorm2d_NHWC(4, fuse_relu=True), (2, 2, 4)),
    "Bottleneck": (lambda: bottleneck.Bottleneck(4, 2, 8, explicit_nhwc=True), (3, 3, 4)),
    "SelfMultiheadAttn": (SelfAttention, (2, 8)),
}


def pairs():
    for name in MODULES:
        recorders = [trace, export, older_onnx, newer_onnx, *[script, fx] * (name in SCRIPTABLE)]
        # Its dtypes differ, which torch.fx cannot see.
        for recorder in (entry for entry in recorders if (name, entry) != ("MixedFusedLayerNorm", fx)):
            quick = recorder in (trace, script, fx) or (name, recorder) == ("FusedLayerNorm", export)
            yield pytest.param(
                name, recorder, id=f"{name}-{recorder.__name__}", marks=[] if quick else pytest.mark.full
            )


@pytest.mark.parametrize(("name", "recorder"), pairs())
def test_modules(name, recorder):
    build, shape = MODULES[name]
    graph = check_recording(recorder, build().to(DEVICE).eval(), lambda batch: (randn(batch, *shape),))
    assert "LayerNorm" not in name or "layer_norm" in graph or "LayerNormalization" in graph
