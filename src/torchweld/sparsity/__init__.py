"""2:4 sparsity: of every four input channels, each row of a weight keeps two."""

from torchweld.sparsity._linear import SparseLinear
from torchweld.sparsity._masks import kept_magnitude, mask_2_4
from torchweld.sparsity._permute import PermutationReport, permute_channels
from torchweld.sparsity._pruner import Pruner
from torchweld.sparsity._search import search_permutation

__all__ = [
    "PermutationReport",
    "Pruner",
    "SparseLinear",
    "kept_magnitude",
    "mask_2_4",
    "permute_channels",
    "search_permutation",
]
