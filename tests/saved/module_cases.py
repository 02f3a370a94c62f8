"""Every public module, and a model with each kind of fusion that `accelerate` made."""

import inspect

import torch
from saved import models
from saved.archive import Case, ids, module_case, wave

import torchweld
from torchweld import blocksparse, distributed, functional, nn
from torchweld.compat import blocksparse as converters
from torchweld.compat import deepspeed, dlrm

ROWS, IMAGES = wave(2, 3, 16), wave(2, 8, 4, 4)
LENGTHS = torch.tensor([3, 2], dtype=torch.int32), torch.tensor([2, 1], dtype=torch.int32)
TARGETS = ids(4, 2, 2).int()


def layout():
    return torch.tensor([[True, False], [True, True]])


def spatial(channels, dims):
    return wave(2, channels, *[3] * dims)


def deepspeed_layer():
    rates = {"attn_dropout_ratio": 0.0, "hidden_dropout_ratio": 0.0, "initializer_range": 0.02}
    config = deepspeed.DeepSpeedTransformerConfig(
        hidden_size=16, intermediate_size=16, heads=1, num_hidden_layers=1, **rates
    )
    return deepspeed.DeepSpeedTransformerLayer(config)


def by_dimensions(dims):
    """The classes that come in 1d, 2d and 3d."""

    def case(name, channels, *args, **options):
        build = getattr(nn, f"{name}{dims}d")
        return {f"{name}{dims}d": module_case(lambda: build(*args, **options), spatial(channels, dims))}

    kernel = (2, *[1] * (dims - 1))
    return {
        **case("BatchNorm", 4, 4, activation="relu"),
        **case("Conv", 2, 2, 2, kernel, activation="relu"),
        **case("BlockSparseConv", 16, layout(), 8, kernel),
        **case("BlockSparseConvTranspose", 16, layout(), 8, kernel),
    }


MODULES = {
    **by_dimensions(1),
    **by_dimensions(2),
    **by_dimensions(3),
    "AddLayerNorm": module_case(lambda: nn.AddLayerNorm(16, return_sum=True), ROWS, ROWS.flip(0)),
    "AddRMSNorm": module_case(lambda: nn.AddRMSNorm(16), ROWS, ROWS.flip(0)),
    "BiasActivation": module_case(lambda: nn.BiasActivation(16), ROWS),
    "BlockSparseLinear": module_case(lambda: nn.BlockSparseLinear(layout(), 8, gate="learned", weight_norm=True), ROWS),
    "ConvEdgeBias": module_case(lambda: nn.ConvEdgeBias(8, (4, 4), 3, padding=1), IMAGES),
    "CrossEntropyLoss": module_case(lambda: nn.CrossEntropyLoss(softcap=5.0, z_loss=0.1), ROWS[0], ids(16, 3)),
    "DeepSpeedTransformerLayer": module_case(deepspeed_layer, ROWS, torch.zeros(2, 1, 1, 3)),
    "DotInteraction": module_case(nn.DotInteraction, ROWS),
    "Dropout": module_case(lambda: nn.Dropout(0.5), ROWS, training=False),
    "Embedding": module_case(lambda: nn.Embedding(9, 4, padding_idx=1), ids(9, 2, 3)),
    "EmbeddingBag": module_case(lambda: nn.EmbeddingBag(9, 4), ids(9, 2, 3)),
    "EmbeddingTables": module_case(lambda: nn.EmbeddingTables([5, 9], 4, hash_ids=True), ids(50, 3, 2)),
    "FrozenBatchNorm2d": module_case(lambda: nn.FrozenBatchNorm2d(8, activation="relu"), IMAGES),
    "FrozenBottleneck": module_case(lambda: nn.FrozenBottleneck(8, 2, 4), IMAGES),
    "GeGLU": module_case(lambda: nn.GeGLU(approximate="tanh"), ROWS),
    "GroupNorm": module_case(lambda: nn.GroupNorm(2, 8, activation="silu"), IMAGES),
    "JointRNNTLoss": module_case(lambda: nn.JointRNNTLoss(16, 5), ROWS, ROWS.flip(0), TARGETS, *LENGTHS),
    "LSTM": module_case(lambda: nn.LSTM(16, 4, layer_norm=True), ROWS),
    "LSTM-sparse": module_case(lambda: nn.LSTM(16, 16, layout=layout(), input_layout=layout(), block_size=8), ROWS),
    "LayerNorm": module_case(lambda: nn.LayerNorm(16), ROWS),
    "LinearCrossEntropyLoss": module_case(lambda: nn.LinearCrossEntropyLoss(16, 5, bias=True), ROWS[0], ids(5, 3)),
    "MLP": module_case(lambda: nn.MLP([16, 8, 4]), ROWS),
    "MaskedSoftmax": module_case(lambda: nn.MaskedSoftmax(0.5, is_causal=True), wave(1, 2, 4, 4)),
    "MultiheadAttention": module_case(lambda: nn.MultiheadAttention(16, 1, norm_residual=True), ROWS, ROWS, ROWS),
    "RMSNorm": module_case(lambda: nn.RMSNorm(16), ROWS),
    "RNNTLoss": module_case(nn.RNNTLoss, wave(2, 3, 3, 5), TARGETS, *LENGTHS),
    "RotaryEmbedding": module_case(lambda: nn.RotaryEmbedding(16), wave(1, 3, 2, 16)),
    "SegmentLayerNorm": module_case(lambda: nn.SegmentLayerNorm(16, segments=2), ROWS),
    "SigmoidFocalLoss": module_case(nn.SigmoidFocalLoss, ROWS[0], ids(16, 3)),
    "SwiGLU": module_case(nn.SwiGLU, ROWS),
    "SyncBatchNorm": module_case(lambda: nn.SyncBatchNorm(8, activation="relu"), IMAGES),
    "TransducerJoint": module_case(lambda: nn.TransducerJoint(activation="relu"), ROWS, ROWS.flip(0)),
    "TransformerLayer": module_case(lambda: nn.TransformerLayer(16, 1, 8, 0.0, "gelu"), ROWS),
}

# These need a process group.
OVER_RANKS = {
    "HaloExchange": module_case(distributed.HaloExchange, IMAGES),
    "HaloExchange-gather": module_case(lambda: distributed.HaloExchange(method="all_gather"), IMAGES),
    "ShardedEmbeddingTables": module_case(lambda: distributed.ShardedEmbeddingTables([5, 9], 4), ids(5, 3, 2)),
    "SpatialBottleneck": module_case(lambda: distributed.SpatialBottleneck(8, 2, 4), IMAGES),
}


def converted(build, *inputs, **options):
    return module_case(lambda: torchweld.accelerate(build()), *inputs, **options)


def chain(*builders):
    return lambda: torch.nn.Sequential(*(getattr(torch.nn, name)(*args) for name, *args in builders))


def fused_loss():
    """Only the loss is compared, since the fused form gives no logits."""
    case = module_case(lambda: torchweld.accelerate(models.LanguageModel(16), fuse_loss=True))

    def advance(model, device="cpu"):
        output = model(input_ids=ids(20, 2, 3).to(device), labels=ids(20, 3, 2).view(2, 3).to(device))
        assert output["logits"] is None
        return output["loss"], torch.autograd.grad(output["loss"], list(model.parameters()))

    return case._replace(advance=advance)


CONVERTED = {
    "accelerate-norms": converted(chain(("LayerNorm", 16), ("RMSNorm", 16)), ROWS),
    "accelerate-own-norm": converted(lambda: models.ScaleNorm(16), ROWS),
    "accelerate-channel-norms": converted(chain(("BatchNorm2d", 8), ("GroupNorm", 2, 8), ("MaxPool2d", 2)), IMAGES),
    "accelerate-norm-act": converted(lambda: models.NormAct(8), IMAGES),
    "accelerate-norm-block": converted(lambda: models.BasicBlock(8), IMAGES),
    "accelerate-mlp": converted(chain(("Linear", 16, 8), ("GELU",), ("Linear", 8, 4), ("LayerNorm", 4)), ROWS),
    "accelerate-scaled": converted(lambda: models.SelfGated(16), ROWS),
    "accelerate-gated": converted(lambda: models.GatedMLP(16), ROWS),
    "accelerate-post-norm": converted(lambda: models.PostNorm(16), ROWS),
    "accelerate-residual": converted(lambda: models.Output(16), ROWS, ROWS.flip(0)),
    "accelerate-attention": converted(lambda: models.Attention(16), ROWS),
    "accelerate-rotary": converted(lambda: models.RotaryAttention(16), ROWS),
    "accelerate-multihead": converted(lambda: torch.nn.MultiheadAttention(16, 1), ROWS, ROWS, ROWS),
    "accelerate-encoder": converted(lambda: torch.nn.TransformerEncoderLayer(16, 1, 8, 0.0), ROWS),
    "accelerate-loss": fused_loss(),
}


def values():
    """Objects that users keep beside a model."""
    pattern = blocksparse.BlockLayout(blocksparse.watts_strogatz_layout(6, 1, 0.5))
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    return {
        "layout": pattern,
        "float_format": functional.FloatFormat(5, 2),
        "function": functional.swiglu,
        "reports": (
            functional.overflow_statistics(ROWS),
            torchweld.sparsity.permute_channels(model, (ROWS,)),
            torchweld.acceleration_report(torchweld.accelerate(model)),
        ),
    }


def use_values(layout, float_format, function, reports):
    statistics, permutation, acceleration = reports
    counts = torch.tensor([permutation.kept_after, len(acceleration.fused)])
    return layout.coordinates(), functional.quantize(ROWS, float_format), function(ROWS), statistics.mean, counts


VALUES = {"values": Case(values, use_values, ("whole",))}


def public_objects(modules=(torchweld, converters, deepspeed, dlrm)):
    """Every exported class and function. A user's model may hold any of them, as its activation for one."""
    for value in (getattr(module, name) for module in modules for name in module.__all__):
        yield from public_objects([value]) if inspect.ismodule(value) else [value]
