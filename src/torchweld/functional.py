"""The fused ops, as functions."""

from torchweld._ops.attention.rotary.api import rotary, rotary_2d
from torchweld._ops.attention.softmax.api import masked_softmax
from torchweld._ops.attention.varlen.api import varlen_attention
from torchweld._ops.blocksparse.attention.api import block_sparse_attention
from torchweld._ops.blocksparse.concrete.api import concrete_gate
from torchweld._ops.blocksparse.lstm.api import lstm_gates
from torchweld._ops.blocksparse.matmul.api import (
    block_sparse_conv,
    block_sparse_conv_transpose,
    block_sparse_linear,
    block_sparse_matmul,
    block_sparse_scores,
)
from torchweld._ops.blocksparse.rows.api import block_sparse_softmax, block_sparse_weight_norm
from torchweld._ops.blocksparse.small_float.api import (
    FloatFormat,
    OverflowStatistics,
    filter_gradient,
    overflow_statistics,
    quantize,
)
from torchweld._ops.blocksparse.top_k.api import rectified_top_k, sparse_relu, top_k_softmax
from torchweld._ops.conv.convolution.api import conv1d, conv2d, conv3d
from torchweld._ops.dense.experts.api import grouped_linear, routed_mlp
from torchweld._ops.dense.gated.api import geglu, swiglu
from torchweld._ops.dense.linear.api import linear, mlp
from torchweld._ops.dense.pointwise.api import bias_activation, dropout, dropout_add
from torchweld._ops.embedding.index_mul.api import index_mul_2d
from torchweld._ops.embedding.interaction.api import dot_interaction
from torchweld._ops.embedding.lookup.api import embedding, embedding_bag
from torchweld._ops.loss.cross_entropy.api import cross_entropy
from torchweld._ops.loss.focal.api import sigmoid_focal_loss
from torchweld._ops.loss.linear_cross_entropy.api import linear_cross_entropy
from torchweld._ops.norm.channel_norm.api import batch_norm, channel_affine, group_norm
from torchweld._ops.norm.layer_norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from torchweld._ops.norm.segment_norm.api import segment_layer_norm
from torchweld._ops.speech.joint.api import transducer_joint
from torchweld._ops.speech.joint_loss.api import joint_rnnt_loss
from torchweld._ops.speech.rnnt_loss.api import rnnt_loss

__all__ = [
    "FloatFormat",
    "OverflowStatistics",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "bias_activation",
    "block_sparse_attention",
    "block_sparse_conv",
    "block_sparse_conv_transpose",
    "block_sparse_linear",
    "block_sparse_matmul",
    "block_sparse_scores",
    "block_sparse_softmax",
    "block_sparse_weight_norm",
    "channel_affine",
    "concrete_gate",
    "conv1d",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "dot_interaction",
    "dropout",
    "dropout_add",
    "embedding",
    "embedding_bag",
    "filter_gradient",
    "geglu",
    "group_norm",
    "grouped_linear",
    "index_mul_2d",
    "joint_rnnt_loss",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lstm_gates",
    "masked_softmax",
    "mlp",
    "overflow_statistics",
    "quantize",
    "rectified_top_k",
    "rms_norm",
    "rnnt_loss",
    "rotary",
    "rotary_2d",
    "routed_mlp",
    "segment_layer_norm",
    "sigmoid_focal_loss",
    "sparse_relu",
    "swiglu",
    "top_k_softmax",
    "transducer_joint",
    "varlen_attention",
]
