"""Layouts for block-sparse layers and attention, and ways to start and to learn them."""

from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld.blocksparse._graphs import (
    balanced_random_layout,
    barabasi_albert_layout,
    picture,
    reach,
    watts_strogatz_2d_layout,
    watts_strogatz_layout,
)
from torchweld.blocksparse._init import identity_, orthogonal_
from torchweld.blocksparse._learning import block_norms, group_lasso_, grow, growth_scores, prune_
from torchweld.blocksparse._patterns import (
    block_masks,
    conv_layout,
    fixed_layout,
    global_layout,
    layout_of,
    local_layout,
    strided_layout,
)
from torchweld.blocksparse._trainers import freeze_closed_blocks, rebuild

__all__ = [
    "BlockLayout",
    "balanced_random_layout",
    "barabasi_albert_layout",
    "block_masks",
    "block_norms",
    "conv_layout",
    "fixed_layout",
    "freeze_closed_blocks",
    "global_layout",
    "group_lasso_",
    "grow",
    "growth_scores",
    "identity_",
    "layout_of",
    "local_layout",
    "orthogonal_",
    "picture",
    "prune_",
    "reach",
    "rebuild",
    "strided_layout",
    "watts_strogatz_2d_layout",
    "watts_strogatz_layout",
]
