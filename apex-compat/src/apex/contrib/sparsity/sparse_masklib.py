"""`create_mask`."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._interop import check_choice
from torchweld.sparsity import mask_2_4

PATTERNS = {"m4n2_1d": "1d", "m4n2_2d_best": "2d", "m4n2_2d_greedy": "2d"}


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Ones, in the tensor's dtype, on the two largest of each four input channels."""
    check_choice("pattern", pattern, PATTERNS)
    check_choice("density", density, (0.5,))
    weight = tensor.detach()[None] if tensor.dim() == 1 else tensor.detach()
    outputs, inputs = weight.shape[:2]
    padded = F.pad(weight, (0, 0) * (weight.dim() - 2) + (0, -inputs % 4, 0, -outputs % 4))
    return mask_2_4(padded, PATTERNS[pattern])[:outputs, :inputs].reshape(tensor.shape).to(tensor.dtype)
