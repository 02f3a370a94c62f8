"""The private names that the Apex drop-in uses. It imports no other private module, so a rename ends here."""

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_probability
from torchweld._core.collectives import Group, has_ranks, place_in, stacked_over_ranks
from torchweld._core.convolution import convolve
from torchweld._core.library import dtype_of, refuse_double_backward, unaliased
from torchweld._core.portable import is_known, move_axis, refuse_scripting
from torchweld._core.precision import autocast_dtype, compute_dtype, upcast
from torchweld._core.products import add_product_, as_matrix, input_gradient, product, product_into
from torchweld._core.sharding import is_sharded, local, placed_like, sharded_like
from torchweld._distributed.sender import BucketSender, check_replicated
from torchweld._distributed.transports import AllGather, SendReceive, Transfer, Transport
from torchweld._engine.bucket import Bucket, Controls
from torchweld._engine.masking import zero_masked_
from torchweld._engine.optimizer import check_range
from torchweld._engine.reference import join_weight, truncate
from torchweld._engine.rule import NO_FLAGS, Flags, Rule, absolute_gradient
from torchweld._engine.settings import Group as ParamGroup
from torchweld._engine.settings import Number
from torchweld._engine.sorter import Columns, Sorter
from torchweld._engine.tables import integers as integer_table
from torchweld._engine.tables import upload
from torchweld._ops.attention.softmax.autograd import softmax_backward
from torchweld._ops.dense.linear.api import check_linear
from torchweld._ops.dense.linear.steps import project_heads
from torchweld._ops.dense.pointwise.autograd import pointwise_backward
from torchweld._ops.loss.cross_entropy.api import check_labels
from torchweld._ops.loss.cross_entropy.autograd import cross_entropy_backward, cross_entropy_forward
from torchweld._ops.loss.cross_entropy.reference import cross_entropy as reference_cross_entropy
from torchweld._ops.loss.focal.padded import focal_sum, focal_sum_and_gradient
from torchweld._ops.norm.channel_norm.api import run_batch_norm
from torchweld._ops.norm.channel_norm.autograd import channel_gradient, channel_moments, channel_reduce, gapless
from torchweld._ops.norm.channel_norm.reference import moments as reference_moments
from torchweld._ops.norm.layer_norm.api import normalize
from torchweld._ops.norm.layer_norm.autograd import norm_backward, norm_forward
from torchweld._ops.norm.layer_norm.reference import norm as reference_norm
from torchweld._ops.speech.joint.api import padded_joint
from torchweld._transformer.attention import check_input, context_of
from torchweld._transformer.masks import check_masks, merge_masks
from torchweld.compat.deepspeed._handed import clipped_scale, handed
from torchweld.optim._adagrad import adagrad_rule
from torchweld.optim._adam import beta_numbers, check_betas, direction, moments, rate
from torchweld.optim._lamb import lamb as apply_trusted
from torchweld.optim._lamb import lamb_moments as advance_moments
from torchweld.optim._lamb import trust_ratio
from torchweld.optim._novograd import novograd_rule
from torchweld.optim._sgd import sgd_rule

__all__ = [
    "NO_FLAGS",
    "AllGather",
    "Bucket",
    "BucketSender",
    "Columns",
    "Controls",
    "Flags",
    "Group",
    "Number",
    "ParamGroup",
    "Rule",
    "SendReceive",
    "Sorter",
    "Transfer",
    "Transport",
    "absolute_gradient",
    "adagrad_rule",
    "add_product_",
    "advance_moments",
    "apply_trusted",
    "as_matrix",
    "autocast_dtype",
    "beta_numbers",
    "channel_gradient",
    "channel_moments",
    "channel_reduce",
    "check_betas",
    "check_choice",
    "check_float",
    "check_input",
    "check_labels",
    "check_linear",
    "check_masks",
    "check_operand",
    "check_probability",
    "check_range",
    "check_replicated",
    "clipped_scale",
    "compute_dtype",
    "context_of",
    "convolve",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "direction",
    "dtype_of",
    "focal_sum",
    "focal_sum_and_gradient",
    "gapless",
    "handed",
    "has_ranks",
    "input_gradient",
    "integer_table",
    "is_known",
    "is_sharded",
    "join_weight",
    "local",
    "merge_masks",
    "moments",
    "move_axis",
    "norm_backward",
    "norm_forward",
    "normalize",
    "novograd_rule",
    "padded_joint",
    "place_in",
    "placed_like",
    "pointwise_backward",
    "product",
    "product_into",
    "project_heads",
    "rate",
    "reference_cross_entropy",
    "reference_moments",
    "reference_norm",
    "refuse_double_backward",
    "refuse_scripting",
    "run_batch_norm",
    "sgd_rule",
    "sharded_like",
    "softmax_backward",
    "stacked_over_ranks",
    "truncate",
    "trust_ratio",
    "unaliased",
    "upcast",
    "upload",
    "use_kernels",
    "zero_masked_",
]
