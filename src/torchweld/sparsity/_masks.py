"""2:4 masks, and the weights of a model that can take one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchweld._core.checks import check_choice, check_float
from torchweld._ops.blocksparse.pruning.api import best_patterns

Select = Callable[[str, Tensor], bool]
PATTERNS = ("1d", "2d")
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def check_weight(weight: Tensor, name: str = "weight", pattern: str = "1d") -> None:
    check_float(name, weight)
    check_choice("pattern", pattern, PATTERNS)
    if weight.dim() < 2 or weight.shape[1] % 4 or (pattern == "2d" and weight.shape[0] % 4):
        sizes = "in a multiple of 4" if pattern == "1d" else "both multiples of 4"
        raise ValueError(f"{name} must be [out, in, ...] with {sizes}, got shape {tuple(weight.shape)}")


def mask_2_4(weight: Tensor, pattern: str = "1d") -> Tensor:
    """The boolean mask that keeps the most magnitude of a `[out, in, ...]` weight, laid out as the weight is.

    Args:
        weight: Its input channels are a multiple of 4, and for "2d" its outputs too.
        pattern: "1d" keeps 2 of every 4 input channels. "2d" also keeps 2 of every 4 output channels, so that the
            transpose is sparse too; it is the best of all 90 patterns for each 4 x 4 block.
    """
    check_weight(weight, pattern=pattern)
    rows = 1 if pattern == "1d" else 4
    mask = torch.empty_like(weight, dtype=torch.bool)
    blocks, places = (
        tensor.unflatten(1, (weight.shape[1] // 4, 4))
        .unflatten(0, (len(weight) // rows, rows))
        .movedim((1, 3), (-2, -1))
        for tensor in (weight.detach(), mask)
    )
    places.copy_(best_patterns(blocks.reshape(-1, 4 * rows)).view(blocks.shape))
    return mask


def kept_magnitude(weight: Tensor, pattern: str = "1d") -> Tensor:
    """The sum of the magnitudes that `mask_2_4` keeps, in float64."""
    return weight.detach().abs().where(mask_2_4(weight, pattern), 0.0).sum(dtype=torch.float64)


def _suits_sparse_tensor_cores(name: str, weight: Tensor) -> bool:
    return weight.shape[0] % 8 == 0 and weight.shape[1] % 16 == 0


def chosen_weights(model: nn.Module, select: Select | None, pattern: str = "1d") -> dict[str, nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    offered = {weight for layer in layers for name, weight in layer.named_parameters(recurse=False) if "weight" in name}
    # An output layer may share its weight with an embedding, which pruning would ruin.
    offered -= {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    chosen = {
        name: weight
        for name, weight in model.named_parameters()
        if weight in offered and weight.dim() >= 2 and (select or _suits_sparse_tensor_cores)(name, weight)
    }
    for name, weight in chosen.items():
        check_weight(weight, name, pattern)
    return chosen
