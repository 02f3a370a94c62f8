"""The fused ops, as modules."""

from torchweld._ops.block_layers.conv import (
    BlockSparseConv1d,
    BlockSparseConv2d,
    BlockSparseConv3d,
    BlockSparseConvTranspose1d,
    BlockSparseConvTranspose2d,
    BlockSparseConvTranspose3d,
)
from torchweld._ops.block_layers.edge_bias import ConvEdgeBias
from torchweld._ops.block_layers.linear import BlockSparseLinear
from torchweld._ops.channel_norm.api import BatchNorm1d, BatchNorm2d, BatchNorm3d, FrozenBatchNorm2d, GroupNorm
from torchweld._ops.conv.api import Conv1d, Conv2d, Conv3d
from torchweld._ops.conv.bottleneck import FrozenBottleneck
from torchweld._ops.dense.api import MLP
from torchweld._ops.embedding.api import Embedding, EmbeddingBag
from torchweld._ops.embedding.tables import EmbeddingTables
from torchweld._ops.focal.api import SigmoidFocalLoss
from torchweld._ops.gated.api import GeGLU, SwiGLU
from torchweld._ops.interaction.api import DotInteraction
from torchweld._ops.joint.api import TransducerJoint
from torchweld._ops.joint_loss.api import JointRNNTLoss
from torchweld._ops.linear_loss.api import LinearCrossEntropyLoss
from torchweld._ops.loss.api import CrossEntropyLoss
from torchweld._ops.lstm.api import LSTM
from torchweld._ops.norm.api import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from torchweld._ops.pointwise.api import BiasActivation, Dropout
from torchweld._ops.rotary.api import RotaryEmbedding
from torchweld._ops.segment_norm.api import SegmentLayerNorm
from torchweld._ops.softmax.api import MaskedSoftmax
from torchweld._ops.sync_norm.api import SyncBatchNorm
from torchweld._ops.transducer.api import RNNTLoss
from torchweld._transformer.attention import MultiheadAttention
from torchweld._transformer.layer import TransformerLayer

__all__ = [
    "LSTM",
    "MLP",
    "AddLayerNorm",
    "AddRMSNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BiasActivation",
    "BlockSparseConv1d",
    "BlockSparseConv2d",
    "BlockSparseConv3d",
    "BlockSparseConvTranspose1d",
    "BlockSparseConvTranspose2d",
    "BlockSparseConvTranspose3d",
    "BlockSparseLinear",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvEdgeBias",
    "CrossEntropyLoss",
    "DotInteraction",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "FrozenBatchNorm2d",
    "FrozenBottleneck",
    "GeGLU",
    "GroupNorm",
    "JointRNNTLoss",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "MaskedSoftmax",
    "MultiheadAttention",
    "RMSNorm",
    "RNNTLoss",
    "RotaryEmbedding",
    "SegmentLayerNorm",
    "SigmoidFocalLoss",
    "SwiGLU",
    "SyncBatchNorm",
    "TransducerJoint",
    "TransformerLayer",
]
