"""The fused ops, as modules."""

from torchweld._ops.attention.rotary.api import RotaryEmbedding
from torchweld._ops.attention.softmax.api import MaskedSoftmax
from torchweld._ops.blocksparse.layers.conv import (
    BlockSparseConv1d,
    BlockSparseConv2d,
    BlockSparseConv3d,
    BlockSparseConvTranspose1d,
    BlockSparseConvTranspose2d,
    BlockSparseConvTranspose3d,
)
from torchweld._ops.blocksparse.layers.edge_bias import ConvEdgeBias
from torchweld._ops.blocksparse.layers.linear import BlockSparseLinear
from torchweld._ops.blocksparse.lstm.api import LSTM
from torchweld._ops.conv.convolution.api import Conv1d, Conv2d, Conv3d
from torchweld._ops.conv.convolution.bottleneck import FrozenBottleneck
from torchweld._ops.dense.experts.mixture import MixtureOfExperts
from torchweld._ops.dense.gated.api import GeGLU, SwiGLU
from torchweld._ops.dense.linear.api import MLP
from torchweld._ops.dense.pointwise.api import BiasActivation, Dropout
from torchweld._ops.embedding.interaction.api import DotInteraction
from torchweld._ops.embedding.lookup.api import Embedding, EmbeddingBag
from torchweld._ops.embedding.lookup.tables import EmbeddingTables
from torchweld._ops.loss.cross_entropy.api import CrossEntropyLoss
from torchweld._ops.loss.focal.api import SigmoidFocalLoss
from torchweld._ops.loss.linear_cross_entropy.api import LinearCrossEntropyLoss
from torchweld._ops.norm.channel_norm.api import BatchNorm1d, BatchNorm2d, BatchNorm3d, FrozenBatchNorm2d, GroupNorm
from torchweld._ops.norm.layer_norm.api import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from torchweld._ops.norm.segment_norm.api import SegmentLayerNorm
from torchweld._ops.norm.sync_norm.api import SyncBatchNorm
from torchweld._ops.speech.joint.api import TransducerJoint
from torchweld._ops.speech.joint_loss.api import JointRNNTLoss
from torchweld._ops.speech.rnnt_loss.api import RNNTLoss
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
    "MixtureOfExperts",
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
