"""Optimizers, layers and a loss that work across the ranks of torch.distributed."""

from torchweld._distributed.experts import ShardedMixtureOfExperts
from torchweld._distributed.halo import HaloExchange
from torchweld._distributed.optimizers import ShardedAdam, ShardedAdamW, ShardedLAMB
from torchweld._distributed.spatial import SpatialBottleneck
from torchweld._distributed.tables import ShardedEmbeddingTables, place_tables
from torchweld._ops.loss.split_cross_entropy.api import vocab_parallel_cross_entropy

__all__ = [
    "HaloExchange",
    "ShardedAdam",
    "ShardedAdamW",
    "ShardedEmbeddingTables",
    "ShardedLAMB",
    "ShardedMixtureOfExperts",
    "SpatialBottleneck",
    "place_tables",
    "vocab_parallel_cross_entropy",
]
